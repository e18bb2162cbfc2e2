"""One life of the gateway: the real scheduler, forwarder and jobs, on the world's fakes."""

from collections import Counter

from twisted.internet.defer import Deferred

from hairproxy.feed import Feed
from hairproxy.forwarding.forwarder import Destination, Forwarder
from hairproxy.jobs.api import JobApi
from hairproxy.jobs.files import JobFiles
from hairproxy.jobs.progress import Progress
from hairproxy.jobs.runner import Runner
from hairproxy.scheduling.journal import LocalPermits
from hairproxy.scheduling.registry import Registry
from hairproxy.scheduling.times import JobTimes
from hairproxy.spool import Spool
from tests.simulation.gpus import Driver
from tests.simulation.stores import Files, Ledger
from tests.simulation.timeline import Clock


class Unobserved:
    def waited(self, *_):
        pass

    attempted = job_ended = waited


class Accounts:
    def __init__(self, weights):
        self._weights = weights
        self.unbilled, self.billed = 0, Counter()

    def weight(self, request):
        return self._weights.get(request.client, 1)

    def obstacle(self, request):
        return None

    def started(self, request, usual_seconds):
        def bill(seconds):
            self.unbilled -= 1
            self.billed[request.id] += seconds

        self.unbilled += 1
        return bill


class NoThreads:
    def run(self, *_):
        return Deferred()


class Process:
    def __init__(self, world):
        self._world = world
        self.clock = clock = Clock(world.timeline)
        times = JobTimes()
        self.permits = LocalPermits(clock, times, self._save_note)
        self.registry = Registry(
            clock, self.permits, times, lambda _, worker: world.gpus[worker.url].probe(clock)
        )
        self.accounts = Accounts({"a": 3})
        self.forwarder = Forwarder(clock, self._destination, Unobserved(), self.accounts)
        self.uploads = Spool("uploads", NoThreads())
        self.uploads.set_limits(1 << 30, 1 << 30)
        self.ledger = Ledger(clock, world.table, world.job_ended)
        self.runner = Runner(
            clock,
            lambda: world.config,
            self.ledger,
            JobFiles(Files(clock, world.job_disk), self.uploads, NoThreads()),
            self.forwarder,
            Progress(Feed()),
            Unobserved().job_ended,
            clock.seconds,
        )
        self.jobs = JobApi(self.runner, lambda: world.config)
        self._driver = Driver(world, clock)

    def start(self):
        self.reload()
        self.permits.inherit(self._world.latest_note(), self.registry.slots_at)
        self.runner.start()

    def reload(self):
        self.registry.apply(self._world.config.upstreams)
        self.forwarder.reroute()
        self.registry.start()

    @property
    def idle(self):
        return self.registry.idle and not self.forwarder.waiting and not self.runner.open

    def _destination(self, request):
        name, obstacle = self._world.routes.get(request.route), self._world.image_disk.obstacle
        if name is not None:
            return Destination(self.registry.pools[name], self._driver, 0, obstacle, obstacle)

    def _save_note(self, note):
        if self.clock.alive:
            self._world.note = note, self.clock.seconds()
