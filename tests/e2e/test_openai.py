"""`"kind": "openai"`, with the official client: on llama.cpp's server, and on stand-ins."""

import json

import httpx

from tests.support.case import GatewayCase, post_head
from tests.support.llama import Llama
from tests.support.processes import until
from tests.support.sdks import openai_client
from tests.support.workers import Gate

HELLO = [{"role": "user", "content": "hello"}]


class OpenAiCase(GatewayCase):
    def begin(self, workers, online=None, **upstream):
        upstreams = {"llm": {"kind": "openai", "workers": workers, **upstream}}
        self.start({"upstreams": upstreams, "routes": [{"prefix": "/v1", "upstream": "llm"}]})
        self.until_health(workers_online=len(workers) if online is None else online)
        self.client = openai_client(base_url=f"{self.gateway.url}/v1", max_retries=0, timeout=30)
        self.addCleanup(self.client.close)

    def chat(self, model, **options):
        return self.client.chat.completions.create(model=model, messages=HELLO, **options)

    def refusal(self, call, *arguments):
        from openai import APIStatusError

        error = self.assertRaises(APIStatusError, call, *arguments)
        return type(error).__name__, error.code


class OnLlamaCpp(OpenAiCase):
    def serve(self, *names):
        """Each server wants a key of its own."""
        self.servers = [self.run_process(Llama(self.folder, one, f"key-{one}")) for one in names]
        keys = [{"Authorization": f"Bearer key-{name}"} for name in names]
        self.keys = dict(zip(self.servers, keys, strict=True))
        self.begin(
            [{"url": one.url, "slots": 1, "headers": self.keys[one]} for one in self.servers]
        )

    def generating(self, server):
        slots = httpx.get(f"{server.url}/slots", headers=self.keys[server], trust_env=False)
        return any(one["is_processing"] for one in slots.json())

    def test_each_model_is_listed_and_answered_by_its_own_server(self):
        self.serve("small", "large")
        self.assertEqual([one.id for one in self.client.models.list()], ["large", "small"])
        wanted = ["small", "large", "large", "small"] * 2
        self.assertEqual([self.chat(one, max_tokens=3).model for one in wanted], wanted)

    def test_a_stream_comes_in_pieces(self):
        self.serve("small")
        chunks = self.chat("small", max_tokens=5, stream=True, extra_body={"ignore_eos": True})
        pieces = [one.choices[0].delta.content for one in chunks if one.choices]
        self.assertEqual(len(list(filter(None, pieces))), 5)

    def leave_a_generation(self, stream):
        self.serve("small")
        body = {"model": "small", "messages": HELLO, "ignore_eos": True, "stream": stream}
        text = json.dumps({**body, "max_tokens": 30_000}).encode()
        head = b"POST /v1/chat/completions HTTP/1.1\r\nHost: h\r\nContent-Length: %d\r\n\r\n"
        with self.connect(head % len(text) + text):
            until(lambda: self.generating(self.servers[0]))
        self.assertEqual(self.chat("small", max_tokens=1).model, "small")
        self.assertIn("cancel task", self.servers[0].log)

    def test_a_stream_stops_when_its_client_leaves(self):
        self.leave_a_generation(stream=True)

    def test_so_does_a_generation_that_is_not_streamed(self):
        self.leave_a_generation(stream=False)


class OnStandIns(OpenAiCase):
    def server(self, *names, handler=None):
        def answer(call):
            if call.target == "/v1/models":
                call.reply(
                    {"data": [{"id": name, "owned_by": "me"} for name in worker.names] or None}
                )
            else:
                (handler or (lambda call: call.reply({"model": call.target})))(call)

        worker = self.worker(answer)
        worker.names = names
        return worker

    def test_an_unknown_model_is_a_404_that_the_client_understands(self):
        self.begin([self.server("a").url])
        self.assertEqual(self.refusal(self.chat, "b"), ("NotFoundError", "model_not_found"))

    def test_a_known_model_whose_worker_is_down_is_a_503(self):
        servers = self.server("a"), self.server("b")
        self.begin([one.url for one in servers], health_check={"interval_seconds": 0.05})
        servers[1].stop()
        self.until_health(workers_online=1)
        self.assertEqual(self.refusal(self.chat, "b"), ("InternalServerError", "no_worker"))
        self.assertEqual([one.id for one in self.client.models.list()], ["a"])

    def test_one_models_failures_shut_out_no_other(self):
        failing = self.server("b", handler=lambda call: call.reply({}, 500))
        self.begin([self.server("a").url, failing.url])
        statuses = [
            self.post(b'{"model": "%c"}' % one, "/v1/x").status_code for one in b"b" * 12 + b"a"
        ]
        self.assertEqual(statuses, [500] * 12 + [200])

    def test_a_model_that_a_server_gains_is_learnt(self):
        self.begin([(server := self.server()).url], health_check={"interval_seconds": 0.05})
        server.names = ["org/new"]
        until(lambda: self.client.models.list().data)
        self.assertEqual(self.client.models.retrieve("org/new").owned_by, "me")

    def test_ollamas_usual_tag_may_be_left_out(self):
        self.begin([self.server("llama3:latest").url])
        self.assertEqual(self.chat("llama3").model, "/v1/chat/completions")

    def test_a_workers_url_may_end_in_v1_as_a_clients_base_url_does(self):
        self.begin([f"{self.server('a').url}/v1"])
        self.assertEqual(self.chat("a").model, "/v1/chat/completions")

    def test_models_in_the_config_replace_those_that_are_listed(self):
        self.begin([{"url": self.server("/models/x.gguf").url, "models": ["x"]}])
        self.assertEqual([one.id for one in self.client.models.list()], ["x"])
        self.assertEqual(self.chat("x").model, "/v1/chat/completions")

    def test_the_model_of_an_upload_is_read_from_its_form(self):
        other, whisper = (
            self.server("a"),
            self.server("whisper", handler=lambda c: c.reply({"text": "t"})),
        )
        self.begin([other.url, whisper.url])
        for _ in range(2):
            heard = self.client.audio.transcriptions.create(model="whisper", file=b"x" * 100_000)
            self.assertEqual(heard.text, "t")

    def test_the_list_of_models_does_not_wait_for_a_slot(self):
        self.begin([{"url": self.server("a", handler=(gate := Gate())).url, "slots": 1}])
        self.addCleanup(gate.open)
        self.post_later(b'{"model": "a"}', "/v1/completions")
        self.until_health(workers_busy=1)
        self.assertEqual([one.id for one in self.client.models.list()], ["a"])

    def test_an_image_keeps_its_slot_when_its_client_leaves(self):
        server = self.server("a", handler=(gate := Gate()))
        self.begin([{"url": server.url, "slots": 1}])
        with self.connect(post_head(2, "/v1/images/generations") + b"{}"):
            until(lambda: server.running)
        second = self.queue(b"{}", path="/v1/images/generations")
        gate.open()
        self.assertEqual((second.result().status_code, server.peak), (200, 1))
