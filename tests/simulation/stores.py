"""A ledger and a folder that can be slow, fail, or fail after they have done what was asked."""

from twisted.internet.defer import Deferred

from hairproxy.errors import Cause, GatewayError
from hairproxy.jobs.record import decode, encode
from hairproxy.runtime import Event
from hairproxy.streams import Whole, read_all

LATENCY = {"well": 0.002, "slow": 2, "failing": 0.01, "unsure": 1}


def storage_error():
    return GatewayError(Cause.STORAGE, "the store is away")


class Device:
    """What outlives the process. It works through its calls in order."""

    mode = "well"

    def __init__(self, clock):
        self.content = {}
        self._clock = clock
        self._busy_until = 0

    def call(self, caller, work):
        done, mode, now = Deferred(), self.mode, self._clock.seconds()
        self._busy_until = max(self._busy_until, now + LATENCY[mode])

        def finish():
            result = None if mode == "failing" or not caller.alive else work()
            if caller.alive and mode in ("failing", "unsure"):
                done.errback(storage_error())
            elif caller.alive:
                done.callback(result)

        self._clock.callLater(self._busy_until - now, finish)
        return done

    def obstacle(self):
        return storage_error() if self.mode == "failing" else None


class Files:
    store = "the fake folder"

    def __init__(self, clock, disk):
        self._clock, self._disk = clock, disk
        self.obstacle = disk.obstacle

    def start(self):
        pass

    stop = start

    async def put(self, name, stream):
        content = await read_all(stream, 1 << 20)
        try:
            await self._disk.call(self._clock, lambda: self._disk.content.update({name: content}))
        except GatewayError:
            self.remove(name)
            raise

    async def open(self, name):
        content = await self._disk.call(self._clock, lambda: self._disk.content.get(name))
        return None if content is None else Whole(content)

    def remove(self, name):
        """As the real one, it never fails; the periodic sweep would make up for it."""
        if self._clock.alive:
            self._disk.content.pop(name, None)
        return self._disk.call(self._clock, lambda: None).addErrback(lambda _: None)


class Ledger:
    full = False

    def __init__(self, clock, table, on_end):
        self.changed, self.reconnected = Event(), Event()
        self.obstacle = table.obstacle
        self._clock, self._table, self._on_end = clock, table, on_end
        self._left_over = [job for job in table.content.values() if not job.finished]

    def open(self):
        pass

    async def close(self):
        pass

    async def _call(self, work):
        return await self._table.call(self._clock, work)

    def _with_key(self, key):
        return next((job for job in self._table.content.values() if key and job.key == key), None)

    async def add(self, job):
        stored = self._table.content
        copy = decode(encode(job))
        return await self._call(lambda: self._with_key(job.key) or stored.setdefault(job.id, copy))

    async def get(self, job_id):
        return await self._call(lambda: self._table.content.get(job_id))

    async def find(self, key):
        return await self._call(lambda: self._with_key(key))

    async def holds(self, job_id):
        return True

    def write(self, job):
        before = self._table.content.get(job.id)
        if before is None or before.finished:
            return False
        self._table.content[job.id] = decode(encode(job))
        if job.finished:
            self._on_end(job)
        self._clock.callLater(0, self.changed.fire, job.id, job.status)
        return True

    async def replace(self, job, by_anyone=False):
        return await self._call(lambda: self.write(job))

    async def adopt(self):
        jobs, self._left_over = self._left_over, []
        return jobs

    async def expire(self, now):
        def expire():
            stored = self._table.content
            old = [job for job in stored.values() if job.finished and job.expires <= now]
            return [stored.pop(job.id) for job in old]

        # A lost answer would leave files for the hourly sweep, which is not simulated.
        return await self._call(expire) if self._table.mode == "well" else []

    async def positions(self, jobs):
        return [1] * len(jobs)
