"""treq on our agent, unaided, against a real socket."""

import gzip
import io

import treq
from twisted.internet.defer import CancelledError
from twisted.internet.task import Cooperator
from twisted.trial.unittest import SynchronousTestCase
from twisted.web.client import FileBodyProducer
from twisted.web.iweb import UNKNOWN_LENGTH, IAgent, IResponse
from zope.interface.verify import verifyObject

from hairproxy.http.agent import Agent
from hairproxy.http.client import Relay, fetch
from hairproxy.http.failures import Cut, NotListening, TimedOut
from hairproxy.runtime import run_alone
from tests.support.workers import Call, Worker


class AgentCase(SynchronousTestCase):
    def serve(self, handler=Call.reply, **options):
        self.server = Worker(handler, **options)
        self.addCleanup(self.server.stop)
        return self.server.url

    def call(self, method, url, times=1, **options):
        async def work(reactor):
            agent = Agent(reactor)
            if callable(data := options.get("data")):
                options["data"] = data(Cooperator(scheduler=lambda f: reactor.callLater(0, f)))
            for _ in range(times):
                response = await treq.request(method, url, agent=agent, reactor=reactor, **options)
                content = await response.content()
            return response, content

        return run_alone(work)


class WithTreq(AgentCase):
    def test_it_provides_the_interfaces(self):
        async def both(reactor):
            agent = Agent(reactor)
            return agent, await agent.request(b"GET", url.encode())

        url = self.serve()
        agent, response = run_alone(both)
        self.assertTrue(verifyObject(IAgent, agent) and verifyObject(IResponse, response))

    def test_method_url_and_headers_reach_the_server(self):
        url = self.serve(lambda call: call.reply(b"hi", 201, [("X-A", "1"), ("X-A", "2")]))
        response, content = self.call("DELETE", url, params={"q": "é"}, headers={"X-B": "b"})
        (call,) = self.server.calls
        self.assertEqual((call.method, call.target), ("DELETE", "/?q=%C3%A9"))
        self.assertEqual((call.headers["x-b"], call.headers["host"]), ("b", url[7:]))
        got = response.code, response.headers.getRawHeaders("x-a"), content
        self.assertEqual(got, (201, ["1", "2"], b"hi"))

    def test_a_large_body_each_way(self):
        body = bytes(range(256)) * 40_000
        url = self.serve(lambda call: call.reply(call.body))
        _, content = self.call("POST", url, data=lambda c: FileBodyProducer(io.BytesIO(body), c))
        self.assertTrue(content == body)

    def test_a_body_of_unknown_length_is_chunked(self):
        def producer(cooperator):
            made = FileBodyProducer(io.BytesIO(b"abc"), cooperator)
            made.length = UNKNOWN_LENGTH
            return made

        url = self.serve(lambda call: call.reply(call.stream.read(13)))
        self.assertEqual(self.call("POST", url, data=producer)[1], b"3\r\nabc\r\n0\r\n\r\n")

    def test_redirects_and_gzip_are_treqs_to_handle(self):
        def handle(call):
            if call.target == "/":
                return call.reply(b"moved", 302, [("Location", "/there")])
            return call.reply(gzip.compress(b"here"), headers=[("Content-Encoding", "gzip")])

        self.assertEqual(self.call("GET", self.serve(handle))[1], b"here")

    def test_a_connection_is_used_again(self):
        self.call("GET", self.serve(), times=3)
        self.assertEqual(len({call.connection for call in self.server.calls}), 1)

    def test_treqs_timeout_cancels_it(self):
        url = self.serve(Call.wait_for_close)
        self.assertRaises(CancelledError, self.call, "GET", url, timeout=0.1)

    def test_a_cut_body_is_an_error(self):
        url = self.serve(lambda call: (call.start(headers=[("Content-Length", 9)]), call.hang_up()))
        self.assertRaises(Cut, self.call, "GET", url)

    def test_nothing_listening(self):
        url = self.serve()
        self.server.stop()
        self.assertRaises(NotListening, self.call, "GET", url)


class OurCalls(AgentCase):
    def test_a_fetch_is_bounded_as_a_whole(self):
        url = self.serve(lambda call: (call.start(), call.wait_for_close()))
        self.assertRaises(TimedOut, run_alone, lambda reactor: fetch(Agent(reactor), url, 0.2))

    def test_a_relay_keeps_no_cookie_and_undoes_no_encoding(self):
        packed, headers = gzip.compress(b"x"), [("Content-Encoding", "gzip"), ("Set-Cookie", "a=1")]
        url = self.serve(lambda call: call.reply(packed, headers=headers))

        async def work(reactor):
            relay = Relay(Agent(reactor))
            for _ in range(2):
                response = await relay.request(b"GET", url.encode(), [], None)
            return await response.content()

        self.assertEqual(run_alone(work), packed)
        self.assertEqual(self.server.calls[1].headers.keys(), ["Host"])
