"""Workers that go on computing whatever becomes of the gateway, and a driver for them."""

from twisted.internet.defer import Deferred
from twisted.internet.task import deferLater

from hairproxy.drivers.run import RunFailed, Trouble
from hairproxy.exchange import Answer, Reply
from hairproxy.scheduling.monitor import Finding, Seen

NETWORK_SECONDS = 0.003
TIMEOUT, STUCK_SECONDS = 8, 30
LOAD_SECONDS = 0.8
# What each kind of upload takes. A slow one outlasts twice the timeout, and a hung one everything.
SECONDS = {"usual": (0.5, 1), "poison": (0.01, 0.5), "slow": (17, 30), "hung": (200, 201)}


class Computation:
    # The gateway cannot know that it is still running: it has lasted beyond all that is plausible.
    excused = False

    def __init__(self, work, started):
        self.work, self.started = work, started
        self.ended = Deferred()


class Gpu:
    """Its mode is "well", "failing" (though its probe passes), "busy" or "dead".

    The first also fails its probes while it computes.
    """

    mode, loaded = "well", None

    def __init__(self, url):
        self.url = url
        self.computing = {}
        # The requests that it has all but the end of.
        self.held = set()

    def die(self):
        self.mode = "dead"
        for computation in list(self.computing):
            self.end(computation, "cut")

    def end(self, computation, outcome):
        if (timer := self.computing.pop(computation, None)) is not None:
            if timer.active():
                timer.cancel()
            computation.ended.callback(outcome)

    async def probe(self, clock):
        await deferLater(clock, NETWORK_SECONDS)
        if self.mode == "dead":
            return Finding(Seen.GONE, "does not answer")
        silent = self.computing and self.url.endswith("1")
        return Finding(Seen.NOT_READY, "answers 503") if silent else Finding()


class PendingImages:
    def __init__(self, clock, disk):
        self.commit = lambda: disk.call(clock, lambda: None)
        self.discard = lambda: None


class SentAhead:
    def __init__(self, driver, gpu, exchange, worker):
        self._driver, self._gpu, self.exchange, self._worker = driver, gpu, exchange, worker
        self.since = driver._clock.seconds()
        gpu.held.add(self)

    def abort(self):
        self._gpu.held.discard(self)

    def run(self, listener, stored):
        self._gpu.held.discard(self)
        return self._driver.run(self.exchange, self._worker, listener, stored)


class Driver:
    def __init__(self, world, clock):
        self._world, self._clock = world, clock

    async def locate(self, exchange, workers):
        return None

    def send_ahead(self, exchange, worker):
        self._world.counts["sent ahead"] += 1
        return SentAhead(self, self._world.gpus[worker.url], exchange, worker)

    async def run(self, exchange, worker, listener, stored):
        world, gpu = self._world, self._world.gpus[worker.url]
        work = world.works[exchange.request.id]
        world.sent(work, exchange, worker)
        await deferLater(self._clock, NETWORK_SECONDS)
        if gpu.mode == "dead":
            raise self._fail(listener, RunFailed(Trouble.ABSENT, "cannot connect"))
        if exchange.websocket:
            listener.free(None)
            return Answer(Reply(101, []))
        if gpu.mode == "busy":
            wait = world.random.choice([None, 2])
            raise self._fail(listener, RunFailed(Trouble.BUSY, "answered 429", retry_after=wait))
        listener.uploaded(exchange.upload.length, NETWORK_SECONDS)
        if stored:
            listener.started()
        outcome = await self._follow(world.compute(gpu, work), listener)
        world.heard(work, gpu, outcome)
        if outcome == "timed out":
            raise RunFailed(Trouble.TIMED_OUT, outcome)
        if outcome != "served":
            answer = Answer(Reply(500, [], b"why")) if outcome == "failed" else None
            raise self._fail(listener, RunFailed(Trouble.FAILED, outcome, answer))
        listener.computed()
        if work.pool.roster.overlaps:
            work.replying = True
            listener.vacate()
            await deferLater(self._clock, world.random.choice([0.01, 0.3, 1.5]))
            work.replying = False
        listener.free(True)
        return Answer(Reply(200, [], work.result), PendingImages(self._clock, world.image_disk))

    def _follow(self, computation, listener):
        outcome, connected = Deferred(), [True]

        def hang_up():
            if connected and connected.pop():
                listener.free(None)

        def time_out():
            listener.failed(RunFailed(Trouble.TIMED_OUT, "timed out"))
            listener.stuck("it timed out", hang_up)
            outcome.callback("timed out")

        def ended(how):
            if self._clock.alive and timer.active():
                timer.cancel()
                outcome.callback(how)
            elif self._clock.alive:
                hang_up()

        timer = self._clock.callLater(TIMEOUT, time_out)
        computation.ended.addCallback(ended)
        return outcome

    @staticmethod
    def _fail(listener, failure):
        listener.failed(failure)
        listener.free(None)
        return failure
