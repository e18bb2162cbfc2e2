"""A call to a worker, on a real socket."""

import gc
import weakref
from unittest.mock import Mock

from twisted.internet.task import deferLater

from hairproxy.drivers.workercall import WorkerCall
from hairproxy.http.agent import Agent
from hairproxy.http.client import Relay
from hairproxy.runtime import Threads, run_alone
from hairproxy.spool import Spool
from hairproxy.streams import Whole, read_all
from tests.http.test_agent import AgentCase


class Garbage(AgentCase):
    def test_a_finished_call_is_freed_without_the_collector(self):
        async def call_once(reactor, relay):
            spool = Spool("uploads", Threads(reactor, "spool", 1))
            spool.set_limits(1 << 30, 1 << 30)
            upload = await spool.collect(Whole(bytes(1 << 20)))
            call = WorkerCall(reactor, relay, 10, True, True, Mock())
            response = await call.send(b"POST", url.encode(), [], upload, None)
            await read_all(body := call.open_body(response), 1000)
            call.hand_over()
            return [weakref.ref(one) for one in (call, body, upload, response.request)]

        async def work(reactor):
            parts = await call_once(reactor, Relay(Agent(reactor)))
            await deferLater(reactor, 0.1)
            return [one() for one in parts]

        url = self.serve()
        gc.disable()
        self.addCleanup(gc.enable)
        self.assertEqual(run_alone(work), [None] * 4)
