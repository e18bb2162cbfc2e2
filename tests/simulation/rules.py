"""What must hold after every step, judged from what the world has seen."""

from collections import Counter, defaultdict, deque

from hairproxy.errors import Cause, GatewayError
from tests.simulation.gpus import NETWORK_SECONDS, STUCK_SECONDS, TIMEOUT

# A request that an obstacle held back is looked at again this often.
POLL_SECONDS = 0.26
RUNS_BEFORE_FAILING = 4


class Broken(AssertionError):
    pass


def _has_model(upstream, worker, work):
    models = next((one.models for one in upstream.workers if one.url == worker.address), None)
    return work.model is None or models is None or work.model in models


class Rules:
    def __init__(self, world):
        self._world = world
        self.broken = []
        self.stores_well_at = 0
        self._ended = set()
        self._caps, self._runs = {}, Counter()
        # For each GPU, the requests that it has failed in a row, and until when it is to be spared.
        self._failed = defaultdict(set)
        self._spared_until = {}
        self._sent_to = defaultdict(lambda: deque(maxlen=20))
        # For each pool and client, the worker that it has stuck to and that has been well since.
        self._homes, self._settings = {}, None

    def _require(self, holds, rule, about=""):
        if not holds:
            self.broken.append(f"{rule} ({about}, at {self._world.timeline.now:.3f})")

    def check(self):
        self._forget_homes()
        self._no_worker_idles_beside_work()
        self._no_slot_is_held_for_nothing()
        self._only_jobs_on_a_worker_show_running()
        self._only_waiting_requests_are_held_open()
        if self.broken:
            raise Broken(self.broken[0])

    # After every step.

    def _no_worker_idles_beside_work(self):
        world, now = self._world, self._world.timeline.now
        registry = world.process.registry
        if now < self.stores_well_at + POLL_SECONDS:
            return
        idle = {
            name: [one for one in pool.online if one.slots.free and one.health.resting_until < now]
            for name, pool in registry.pools.items()
        }
        for delivery in world.process.forwarder.waiting if any(idle.values()) else ():
            ticket, workers = delivery._ticket, idle.get(world.routes.get(delivery._ticket.route))
            if workers and ticket.not_before + POLL_SECONDS < now:
                fit = [one for one in workers if one.url not in ticket.failures]
                fit = [one for one in fit if not (ticket.failures and one.health.failing)]
                fit = [one for one in fit if self._could_have(one, ticket, delivery._queue)]
                self._require(not fit, "a worker is idle beside work", ticket.request_id)

    def _could_have(self, worker, ticket, queue):
        settings, now = queue._roster.settings, self._world.timeline.now
        if not _has_model(settings, worker, self._world.works[ticket.request_id]):
            return False
        if settings.dispatch.sticky and not ticket.failures:
            if queue._roster.reach(ticket).url != worker.url:
                return False
        if ticket in getattr(queue, "_bookings", ()):
            return False  # It lapses soon enough, which another rule sees to.
        # It may be left to a warm worker, for as long as a load takes and the choice is looked at.
        cold = ticket.models not in ((), worker.slots.loaded)
        patience = cold and 1.13 * queue.costs.seconds + 0.051
        # Another upstream that shares the worker may just have warmed it.
        if len(worker.slots.wakers) > 1 and now < worker.slots.loaded_at + queue.costs.seconds:
            return False
        return now >= max(ticket.since, worker.slots.freed_at) + patience

    def _only_waiting_requests_are_held_open(self):
        world = self._world
        waiting = {one.exchange for one in world.process.forwarder.waiting}
        for gpu in world.gpus.values():
            for held in gpu.held:
                name = held.exchange.request.id
                offered = any(one.request_id == name for one in self._slots(gpu).leases)
                self._require(offered or held.exchange in waiting, "an upload is left open", name)
                self._require(world.timeline.now - held.since < 5.5, "an upload is held too long")

    def _slots(self, gpu):
        return self._world.process.registry.slots_at(gpu.url)

    def _no_slot_is_held_for_nothing(self):
        world = self._world
        for url, slots in world.process.registry.slots.items():
            computing = {one.work.name for one in world.gpus[url].computing}
            for lease in slots.leases:
                on_its_way = world.timeline.now - lease.started <= NETWORK_SECONDS * 1.01
                inherited = "restart" in (lease.stuck or "")
                # Behind a reply that is still being read, the next one keeps its slot.
                behind = world.works[lease.request_id].replying and self._replies(url) > 1
                used = lease.request_id in computing or on_its_way or inherited or behind
                self._require(used, "a slot is held for nothing", lease.request_id)

    def _replies(self, url):
        recent = self._sent_to[url]
        return sum(work.replying for work in recent)

    def _only_jobs_on_a_worker_show_running(self):
        for job in self._world.process.runner.open.values():
            work = self._world.works[job.exchange.request.id]
            shown = job.lifecycle.status == "running"
            self._require(
                work.computed or not shown, "a job that never ran shows running", work.name
            )

    # When something happens.

    def check_sending(self, work, exchange, worker):
        world = self._world
        self._require(not worker.drained, "a drained worker got work", worker.url)
        self._require(worker.url not in world.process.registry.drained, "a drained worker got work")
        upstream = world.config.upstreams.get(world.routes.get(work.path))
        self._require(upstream and worker.address in upstream.urls, "work left its route")
        self._require(exchange.fields.get(b"authorization") == work.key, "credentials are lost")
        self._require(b"".join(exchange.upload.pieces) == work.upload, "the upload differs")
        spared_until, process = self._spared_until.get(worker, (0, None))
        spared = process is world.process and world.timeline.now < spared_until
        self._require(not spared, "a failing worker is not backed off", worker.url)
        # The cap that counts is the one in force when the work was sent.
        caps = (
            entry.slots or one.dispatch.per_worker_concurrency
            for one in world.config.upstreams.values()
            for entry in one.workers
            if entry.url == worker.address
        )
        self._caps[work.name] = min(caps, default=0)
        work.worker = worker
        work.pool = world.process.registry.pools.get(world.routes.get(work.path))
        self._sent_to[worker.url].append(work)
        if upstream:
            self._require(_has_model(upstream, worker, work), "a worker lacks the model", work.name)
            self._forget_homes()
            if upstream.dispatch.sticky and exchange.record.attempts == 1:
                self._check_sticking(work, worker)

    def _check_sticking(self, work, worker):
        key = work.pool, work.client, work.model
        home = self._homes.setdefault(key, worker)
        self._require(home is worker, "a client left its worker", work.name)

    def _forget_homes(self):
        """A client may move once its worker has been out, or its upstream has changed."""
        settings = self._world.config, [list(one.online) for one in self._pools()]
        if settings != self._settings:
            self._settings, self._homes = settings, {}

    def _pools(self):
        return self._world.process.registry.pools.values()

    def check_cap(self, gpu):
        *_, newest = counted = [
            one
            for one in gpu.computing
            if not one.excused and self._world.timeline.now - one.started < TIMEOUT + STUCK_SECONDS
        ]
        self._require(len(counted) <= self._caps[newest.work.name], "a cap is exceeded", gpu.url)

    def note_outcome(self, work, gpu, outcome):
        world, failed = self._world, self._failed[work.worker]
        self._runs[work, world.process] += outcome == "failed" and work.style == "job"
        often = self._runs[work, world.process] > RUNS_BEFORE_FAILING
        self._require(not often, "a bad upload ran too often", work.name)
        if outcome == "served":
            failed.clear()
        elif outcome == "failed":
            failed.add(work.name)
            if len(failed) > 1 and work.pool.waiting:
                self._spared_until[work.worker] = world.timeline.now + 0.2, world.process

    def is_entitled_to_a_place(self, work):
        """A client that has nothing in hand, while another's jobs are queued on its route."""
        process = self._world.process
        mine = [one for one in self._world.connected.values() if one.client == work.client]
        jobs = process.runner.open.values()
        if len(mine) > 1 or any(job.exchange.request.client == work.client for job in jobs):
            return False
        # A keyed request looks its key up first, and the queue may have changed by then.
        waiting = (job for job in jobs if job.delivery in process.forwarder.waiting)
        return work.style in ("plain", "job") and any(
            job.exchange.request.route == work.path for job in waiting
        )

    def check_answer(self, work, exchange, answer):
        if not isinstance(answer, GatewayError):
            self._require(answer.status != 200 or answer.body == work.result, "a wrong answer")
        elif work.style == "websocket" and answer.cause is Cause.RETRIES_SPENT:
            others = [one for one in work.pool.online if self._world.gpus[one.url].mode != "dead"]
            lone = exchange.record.attempts == 1 and any(one is not work.worker for one in others)
            self._require(not lone, "a WebSocket did not fail over", work.name)
        if not work.computed:
            self._require(not self._world.process.accounts.billed[work.name], "a bill for nothing")
        if work.style == "plain":
            self._require(work.outcomes["served"] <= 1, "a request ran twice", work.name)

    def check_end(self, work, job):
        self._require(job.id not in self._ended, "a job ended twice", work.name)
        self._ended.add(job.id)
        settings = self._world.config.jobs
        if job.status == "done":
            body = self._world.job_disk.content.get(job.result.file, job.result.body)
            self._require(body == work.result, "a wrong result", work.name)
        elif job.status == "cancelled":
            known = job.id in self._world.accepted
            self._require(work.cancelled or not known, "a job was cancelled unasked", work.name)
        else:
            outcomes = work.outcomes
            by_workers = outcomes["failed"] + outcomes["cut"] >= RUNS_BEFORE_FAILING
            late = (
                outcomes["timed out"]
                or self._world.timeline.now >= job.created + settings.wait_seconds - 1
            )
            crashed = min(work.cut_off, work.computed) >= settings.max_runs
            self._require(by_workers or late or crashed, "a job failed without cause", job.result)

    def check_stop(self):
        """Only jobs that a worker has, and stores that are away, may keep a stop waiting."""
        world = self._world
        if world.timeline.now > self.stores_well_at + 12:
            for job in world.process.runner.open.values():
                work = world.works[job.exchange.request.id]
                self._require(work.computed, "a stop waited for a queued job", work.name)

    def check_at_rest(self):
        world, process = self._world, self._world.process
        pools = process.registry.pools.values()
        self._require(world.accepted.keys() <= self._ended, "an accepted job never ended")
        for name, left in {
            "requests": world.connected,
            "jobs": process.runner.open,
            "records": world.table.content,
            "waiters": [*process.forwarder.waiting, *process.jobs._watchers],
            "places": [client for pool in pools for client in pool.scheduler._places],
            "leases": [lease for pool in pools for one in pool.workers for lease in one.leases],
            "tokens": [url for url, one in process.registry.slots.items() if one.free != one.limit],
            "upload bytes": process.uploads.total_bytes,
            "open uploads": [one for gpu in world.gpus.values() for one in gpu.held],
            "replies": [one for pool in pools for w in pool.workers for one in w.replying],
            "bills": process.accounts.unbilled,
            "notes": world.note[0].running,
        }.items():
            self._require(not left, f"{name} leak", left)
        # A crash between a file's write and its record's leaves the file for the hourly sweep.
        allowed = 40 * (world.counts["crash"] + world.counts["stop"])
        self._require(len(world.job_disk.content) <= allowed, "files leak", world.job_disk.content)
        self.check()
