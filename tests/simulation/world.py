"""Everything around the gateway, what can happen there, and the rules that must hold throughout."""

import random
from collections import Counter

from msgspec.structs import replace
from twisted.internet.defer import Deferred
from twisted.logger import globalLogPublisher

from hairproxy.cancellation import Reason
from hairproxy.config.load import parse
from hairproxy.errors import Cause, GatewayError
from hairproxy.exchange import Exchange, Request
from hairproxy.headers import fields_of
from hairproxy.scheduling.journal import Note
from hairproxy.stages.jobs import take_jobs
from hairproxy.streams import Whole
from tests.simulation.gpus import LOAD_SECONDS, SECONDS, STUCK_SECONDS, TIMEOUT, Computation, Gpu
from tests.simulation.process import Process
from tests.simulation.rules import Rules
from tests.simulation.stores import Device
from tests.simulation.timeline import Clock, Timeline
from tests.support.exchanges import exchange_for

URLS = [f"http://127.0.0.1:{port}" for port in (1, 2, 3)]
PATHS = ("/a", "/b")
MODELS = "mno"
MAX_QUEUE, WAIT_SECONDS, KEEP_SECONDS, STOP_SECONDS = 12, 600, 60, 12
# How often each thing happens, against the others.
EVENTS = {
    "arrive": 90,
    "flood": 2,
    "hang_up": 6,
    "cancel": 8,
    "retry_with_key": 5,
    "upset_gpu": 6,
    "upset_store": 4,
    "reload": 4,
    "drain": 2,
    "free_stuck": 0.5,
    "crash": 1.5,
    "stop": 1,
}


class Work:
    """One thing that a client wants done, and what the world has seen of it."""

    job_id = exchange = ended = model = None
    cancelled = replying = False

    def __init__(self, name, client, path, kind, style):
        self.name, self.client, self.path, self.kind, self.style = name, client, path, kind, style
        # About every other one is large enough to be sent ahead.
        self.key = name.encode()
        self.upload = self.key * (10_000 if name[-1] in "02468" and style != "keyed" else 1)
        self.result = b"made of " + self.key * (1000 if name.endswith("0") else 1)
        self.outcomes = Counter()
        self.computed = self.cut_off = 0

    @property
    def models(self):
        return (self.model,) if self.model else ()


class World:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.timeline = Timeline()
        self.clock = Clock(self.timeline)
        self.gpus = {url: Gpu(url) for url in URLS}
        self.table, self.job_disk, self.image_disk = (Device(self.clock) for _ in range(3))
        self.note = Note(), 0
        self.works, self.connected, self.accepted = {}, {}, {}
        self.counts = Counter()
        self.stop_at = None
        self.rules = Rules(self)
        self._configure(shuffled=False)
        self.process = Process(self)
        self.process.start()

    def run(self, steps):
        globalLogPublisher.addObserver(self._logged)
        try:
            return self._run(steps)
        finally:
            globalLogPublisher.removeObserver(self._logged)

    def _logged(self, event):
        if "log_failure" in event:
            self.rules.broken.append(event["log_failure"].getTraceback())

    def _run(self, steps):
        for _ in range(steps):
            (event,) = self.random.choices(list(EVENTS), list(EVENTS.values()))
            self.counts[event] += 1
            getattr(self, event)()
            self._after_each()
            self.timeline.advance(self.random.choice([0, 0.001, 0.1, 0.5, 2]), self._after_each)
        self._calm_down()
        self.rules.check_at_rest()
        return self

    def _after_each(self):
        if self.stop_at is not None and (self.process.idle or self.timeline.now > self.stop_at):
            self.rules.check_stop()
            self.process.forwarder.refuse_waiting()
            self.process.permits.stop()
            self.crash()
        self.rules.check()

    def _calm_down(self):
        self.timeline.advance(STOP_SECONDS + 30, self._after_each)
        self.process.registry.set_drained(set())
        self._configure(shuffled=False)
        self.process.reload()
        until = self.timeline.now + 2 * WAIT_SECONDS
        while not self.process.idle and self.timeline.now < until:
            self.timeline.advance(5, self._after_each)
        self.timeline.advance(KEEP_SECONDS + STUCK_SECONDS + 5, self._after_each)

    def _spawn(self, coroutine, done=lambda result: None):
        def finished(result):
            error = getattr(result, "value", None)
            if error is not None and not isinstance(error, GatewayError):
                self.rules.broken.append(result.getTraceback())
            else:
                done(error or result)

        Deferred.fromCoroutine(coroutine).addBoth(finished).addErrback(self.rules.broken.append)

    # What clients do.

    def arrive(self, client=None, style=None):
        (kind,) = self.random.choices(list(SECONDS), [88, 8, 3, 1])
        style = style or self.random.choice(["plain"] * 4 + ["job"] * 4 + ["keyed", "websocket"])
        name, path = f"w{len(self.works)}", self.random.choice(PATHS)
        self.works[name] = Work(name, client or self.random.choice("abcde"), path, kind, style)
        if style != "websocket":
            self.works[name].model = self.random.choice([None, *MODELS])
        self._send(self.works[name])

    def flood(self):
        for _ in range(MAX_QUEUE + 3):
            self.arrive("greedy", "job")

    def retry_with_key(self):
        if keyed := [one for one in list(self.works.values())[-20:] if one.style == "keyed"]:
            self._send(self.random.choice(keyed))

    def _send(self, work):
        if self.stop_at is not None or work.path not in self.routes:
            return
        headers = [(b"Authorization", work.key)]
        headers += [(b"Prefer", b"respond-async")] * (work.style in ("job", "keyed"))
        headers += [(b"Idempotency-Key", work.key)] * (work.style == "keyed")
        client, target = work.client, work.path.encode()
        about = (client, client, False, b"http", b"h", True, work.path, [])
        request = Request(work.name, b"POST", target, headers, *about, models=work.models)
        exchange = Exchange(request, fields_of(headers), self.timeline.now)
        exchange.websocket = work.style == "websocket"
        self.connected[exchange] = work
        entitled = [self.rules.is_entitled_to_a_place(work)]

        def answered(answer):
            del self.connected[exchange]
            exchange.release()
            refused = isinstance(answer, GatewayError)
            self.counts[f"{work.style}: {answer.cause.label if refused else answer.status}"] += 1
            if refused and answer.cause is Cause.QUEUE_FULL and any(entitled):
                self.rules.broken.append(f"newcomer {work.client} got no place")
            elif not refused and answer.status == 202:
                work.job_id = dict(answer.headers)[b"Location"].decode().rpartition("/")[2]
                self.accepted[work.job_id] = work
            self.rules.check_answer(work, exchange, answer)

        self._spawn(self._serve(self.process, exchange, work), answered)
        entitled.clear()  # Later it may be evicted, if its client goes on sending.

    @staticmethod
    async def _serve(process, exchange, work):
        exchange.upload = await process.uploads.collect(Whole(work.upload))
        return await take_jobs(process.jobs, None, process.forwarder.forward)(exchange)

    def hang_up(self):
        if self.connected:
            self.random.choice(list(self.connected)).cancellation.cancel(Reason.CLIENT_LEFT)

    def cancel(self):
        waiting = [job for job in self.table.content.values() if job.id in self.accepted]
        if not waiting or self.stop_at is not None:
            return
        job = self.random.choice(waiting[-10:])
        self.accepted[job.id].cancelled = True
        if self.random.random() < 0.7:
            self._spawn(self.process.jobs.cancel(exchange_for(), job))
        else:  # As another instance would.
            ended = replace(job, status="cancelled", key=None, expires=self.timeline.now + 9)
            if self.process.ledger.write(ended):
                for name in (job.upload_file, job.credentials_file):
                    self.job_disk.content.pop(name, None)

    # What goes wrong, and what operators do.

    def _for_a_while(self, thing, mode, seconds):
        thing.mode = mode
        self.clock.callLater(seconds, setattr, thing, "mode", "well")

    def upset_gpu(self):
        gpu, mode = (
            self.gpus[self.random.choice(URLS)],
            self.random.choice(["failing", "busy", "dead"]),
        )
        if gpu.mode == "well":
            self._for_a_while(gpu, mode, 3 if mode == "failing" else self.random.uniform(1, 20))
            if mode == "dead":
                gpu.die()
                self.arrive(style="websocket")  # Or hardly any would come before the next probe.

    def upset_store(self):
        device = self.random.choice([self.table, self.job_disk, self.image_disk])
        if device.mode == "well":
            mode = self.random.choice(["slow", "failing", "unsure"])
            self._for_a_while(device, mode, self.random.uniform(0.5, 8))
            self.rules.stores_well_at = max(self.rules.stores_well_at, self.timeline.now + 8)

    def _configure(self, shuffled):
        pick = self.random
        names = pick.sample("xyz", 2) if shuffled else "xy"
        dispatch = {"max_queue": MAX_QUEUE, "queue_wait_seconds": 10}
        dispatch |= {"request_timeout_seconds": TIMEOUT, "stuck_seconds": STUCK_SECONDS}

        def worker(url):
            models = pick.sample(MODELS, 2) if pick.random() < 0.3 else None
            return {"url": url, "models": models, "slots": pick.choice([None, None, None, 2])}

        def own_dispatch():
            chosen = {"overlap_transfers": pick.random() < 0.5, "sticky": pick.random() < 0.2}
            return {**dispatch, **chosen, "per_worker_concurrency": pick.choice([1, 1, 2])}

        upstreams = {
            name: {
                "workers": [*map(worker, pick.sample(URLS, pick.randint(1, 3)))]
                if shuffled
                else URLS,
                "dispatch": own_dispatch(),
                "health_check": {"interval_seconds": 4},
            }
            for name in names
        }
        self.routes = {path: pick.choice(names) for path in PATHS}
        if shuffled and pick.random() < 0.1:
            del self.routes[pick.choice(PATHS)]
        routes = [{"path": path, "upstream": name} for path, name in self.routes.items()]
        jobs = {"wait_seconds": WAIT_SECONDS, "keep_seconds": KEEP_SECONDS}
        self.config = parse({"upstreams": upstreams, "routes": routes, "jobs": jobs})

    def reload(self):
        self._configure(shuffled=True)
        self.process.reload()

    def drain(self):
        registry = self.process.registry
        registry.set_drained(set() if registry.drained else {self.random.choice(URLS)})

    def free_stuck(self):
        url = self.random.choice(URLS)
        slots = self.process.registry.slots_at(url)
        freed = {lease.request_id for lease in slots.stuck}
        for computation in self.gpus[url].computing:
            computation.excused |= computation.work.name in freed
        slots.free_stuck("the test says so")

    def stop(self):
        if self.stop_at is None:
            self.stop_at = self.timeline.now + STOP_SECONDS
            self.process.jobs.wind_down()

    def crash(self):
        self.process.clock.alive, self.stop_at, self.connected = False, None, {}
        for gpu in self.gpus.values():
            gpu.held.clear()
            for computation in gpu.computing:
                computation.excused |= computation.work.kind in ("slow", "hung")
        for job in self.table.content.values():
            self.works[job.request.id].cut_off += job.status == "running"
        self.process = Process(self)
        self.process.start()

    def latest_note(self):
        note, written = self.note
        gone = self.timeline.now - written
        left = [job for job in note.running if job.seconds_left > gone]
        running = [replace(job, seconds_left=job.seconds_left - gone) for job in left]
        return Note(running, note.longest_times)

    # What the fakes report.

    def sent(self, work, exchange, worker):
        self.rules.check_sending(work, exchange, worker)

    def compute(self, gpu, work):
        computation = Computation(work, self.timeline.now)
        failing = gpu.mode == "failing"
        seconds = 0.01 if failing else self.random.uniform(*SECONDS[work.kind])
        if work.model and not failing:
            seconds += LOAD_SECONDS * (gpu.loaded not in (None, work.model))
            self.counts["load"] += gpu.loaded != work.model
            gpu.loaded = work.model
        outcome = "failed" if failing or work.kind == "poison" else "served"
        gpu.computing[computation] = self.clock.callLater(seconds, gpu.end, computation, outcome)
        work.computed += 1
        self.rules.check_cap(gpu)
        return computation

    def heard(self, work, gpu, outcome):
        work.outcomes[outcome] += 1
        self.rules.note_outcome(work, gpu, outcome)

    def job_ended(self, job):
        self.counts[f"job {job.status}"] += 1
        self.rules.check_end(self.works[job.request.id], job)
