"""The real scheduler and forwarder on a fake clock, with GPUs that never fail."""

import itertools
from types import SimpleNamespace

from msgspec.structs import replace
from twisted.internet.defer import Deferred
from twisted.internet.task import deferLater

from hairproxy.config.load import parse
from hairproxy.config.schema import HealthCheck
from hairproxy.exchange import Answer, Reply
from hairproxy.forwarding.forwarder import Destination, Forwarder
from hairproxy.scheduling.journal import LocalPermits
from hairproxy.scheduling.monitor import Finding, Seen
from hairproxy.scheduling.registry import Registry
from hairproxy.scheduling.times import JobTimes
from tests.simulation.process import Accounts, Unobserved
from tests.simulation.timeline import Clock, Timeline
from tests.support.exchanges import exchange_for


def url(number):
    return f"http://127.0.0.1:{number + 1}"


class Rig:
    def __init__(self, workers=1, load_seconds=0, weights=(), **dispatch):
        """`workers` is how many, or what each has besides its URL."""
        self.timeline = Timeline()
        self.clock = clock = Clock(self.timeline)
        self.load_seconds, self.loaded, self.loads = load_seconds, {}, 0
        self.runs, self._sent, self._numbers = [], {}, itertools.count()
        self._down = set()
        entries = [{}] * workers if isinstance(workers, int) else workers
        entries = [{"url": url(number), **one} for number, one in enumerate(entries)]
        config = parse({"workers": entries, "dispatch": dispatch, "health_check": None})
        times = JobTimes()
        self.registry = Registry(clock, LocalPermits(clock, times, id), times, self._probe)
        self.registry.apply(config.upstreams)
        self.registry.start()
        self.pool = self.registry.pools["default"]
        destination = Destination(self.pool, self, 0, lambda: None, lambda: None)
        accounts = Accounts(dict(weights))
        self.forwarder = Forwarder(clock, lambda _: destination, Unobserved(), accounts)

    async def _probe(self, pool, worker):
        return Finding(Seen.GONE, "is gone") if worker.url in self._down else Finding()

    def take_down(self, number):
        self._down.add(url(number))
        self.pool.workers[number].health.probe_failed(HealthCheck(unhealthy_threshold=1), "is gone")
        self.pool.review()

    def advance(self, seconds):
        self.timeline.advance(seconds, lambda: None)

    def send(self, client="a", model=None, seconds=1, size=0, then=None):
        """Return what is known of the request; that fills in as time passes."""
        exchange = exchange_for()
        models, name = (model,) if model else (), str(next(self._numbers))
        exchange.request = replace(exchange.request, id=name, client=client, models=models)
        exchange.upload = SimpleNamespace(length=size)
        sent = SimpleNamespace(client=client, model=model, seconds=seconds, exchange=exchange)
        sent.came, sent.worker, sent.error, sent.ahead = self.timeline.now, None, None, []
        self._sent[name] = sent

        def failed(failure):
            sent.error = failure.value.cause

        ended = Deferred.fromCoroutine(self.forwarder.forward(exchange)).addErrback(failed)
        ended.addCallback(lambda _: then and then())
        return sent

    def keep_sending(self, client, model, seconds=1):
        """One request after another. `model` is called for each."""

        def again():
            self.clock.callLater(0.001, self.keep_sending, client, model, seconds)

        self.send(client, model(), seconds, then=again)

    @property
    def errors(self):
        return [one.error for one in self._sent.values() if one.error]

    # As the driver.

    def send_ahead(self, exchange, worker):
        sent = self._sent[exchange.request.id]
        sent.ahead.append(booking := SimpleNamespace(at=self.timeline.now, worker=worker.url))
        booking.aborted = False
        booking.abort = lambda: setattr(booking, "aborted", True)
        booking.run = lambda listener, stored: self.run(exchange, worker, listener, stored)
        return booking

    async def run(self, exchange, worker, listener, stored):
        sent = self._sent[exchange.request.id]
        sent.worker, sent.began = worker.url, self.timeline.now
        sent.waited = sent.began - sent.came
        self.runs.append(sent)
        loads = sent.model is not None and self.loaded.setdefault(worker, sent.model) != sent.model
        self.loaded[worker] = sent.model or self.loaded.get(worker)
        self.loads += loads
        await deferLater(self.clock, 0)
        listener.uploaded(0, 0)
        await deferLater(self.clock, sent.seconds + loads * self.load_seconds)
        listener.free(True)
        return Answer(Reply(200, []))
