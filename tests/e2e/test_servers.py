"""The examples in etc/servers, each against a stand-in that has only its server's own paths."""

import json

from tests.support.case import GatewayCase
from tests.support.processes import ROOT
from tests.support.sdks import gemini_client, openai_client
from tests.support.workers import b64, picture

IMAGE = picture()
TEXT = b64(IMAGE)


class ExampleCase(GatewayCase):
    def start_example(self, name, replies):
        """`replies` has the body for each "METHOD /path". Anything else is a 404."""
        config = json.loads((ROOT / f"etc/servers/{name}.json").read_text())
        (upstream,) = config["upstreams"].values()

        def answer(call):
            body = replies.get(f"{call.method} {call.target}")
            call.reply(body or {"detail": "Not Found"}, 200 if body else 404)

        worker = self.worker(answer)
        worker.on_probe = answer
        upstream["workers"] = [worker.url]
        self.start(config)

    def ask(self, call):
        reply = self.http.request(*call.split(), json={})
        self.assertEqual(reply.status_code, 200, call)
        return reply.json()

    def assertImage(self, url):
        self.assertEqual(self.http.get(url).content, IMAGE)


class OpenAi(ExampleCase):
    def client(self, call, body):
        self.start_example("openai", {"GET /v1/models": {"data": [{"id": "m"}]}, call: body})
        client = openai_client(base_url=f"{self.gateway.url}/v1")
        self.addCleanup(client.close)
        return client

    def test_images(self):
        body = {"created": 1, "data": [{"b64_json": TEXT, "url": None}]}
        client = self.client("POST /v1/images/generations", body)
        (result,) = client.images.generate(prompt="a").data
        self.assertIsNone(result.b64_json)
        self.assertImage(result.url)

    def test_only_the_models_that_the_server_lists_are_offered(self):
        client = self.client("POST /v1/images/generations", {"data": []})
        self.assertEqual([model.id for model in client.models.list()], ["m"])
        reply = self.http.post("/v1/images/generations", json={"model": "other"})
        self.assertEqual(reply.json()["error"]["code"], "model_not_found")

    def test_responses(self):
        item = {"id": "i", "type": "image_generation_call", "status": "completed", "result": TEXT}
        client = self.client("POST /v1/responses", {"id": "r", "output": [item]})
        self.assertImage(client.responses.create(model="m", input="a").output[0].result)


class Gemini(ExampleCase):
    def test_the_official_client_with_each_version(self):
        part = {"inlineData": {"mimeType": "image/png", "data": TEXT}}
        body = {"candidates": [{"content": {"parts": [part]}}]}
        calls = [f"POST /{version}/models/m:generateContent" for version in ("v1", "v1beta")]
        self.start_example("gemini", dict.fromkeys(calls, body))
        for version in ({}, {"api_version": "v1"}, {"api_version": "v1beta"}):
            options = {"base_url": self.gateway.url, **version}
            with gemini_client(options) as client:
                (found,) = client.models.generate_content(model="m", contents="a").parts
            self.assertImage(found.file_data.file_uri)


class Others(ExampleCase):
    def test_a1111_without_its_web_page(self):
        lists = [f"POST /sdapi/v1/{name}" for name in ("txt2img", "img2img", "extra-batch-images")]
        single = "POST /sdapi/v1/extra-single-image"
        replies = {"GET /sdapi/v1/samplers": [{"name": "Euler"}], single: {"image": TEXT}}
        self.start_example("a1111", replies | {call: {"images": [TEXT]} for call in lists})
        for call in lists:
            self.assertImage(self.ask(call)["images"][0])
        self.assertImage(self.ask(single)["image"])

    def test_comfyui_api(self):
        calls = ["POST /prompt", "POST /workflow/flux/txt2img"]
        replies = {"GET /ready": {"status": "ready"}} | {call: {"images": [TEXT]} for call in calls}
        self.start_example("comfyui-api", replies)
        for call in calls:
            self.assertImage(self.ask(call)["images"][0])

    def test_cog_with_and_without_an_id(self):
        calls = ["POST /predictions", "PUT /predictions/abc"]
        replies = {call: {"output": [f"data:image/png;base64,{TEXT}"]} for call in calls}
        self.start_example("cog", replies | {"GET /health-check": {"status": "READY"}})
        for call in calls:
            self.assertImage(self.ask(call)["output"][0])

    def test_runpod_with_and_without_an_endpoint_id(self):
        body = {"status": "COMPLETED", "output": {"images": [{"data": TEXT, "type": "base64"}]}}
        self.start_example("runpod", {"POST /runsync": body})
        for start in ("", "/my-endpoint", "/v2/my-endpoint"):
            self.assertImage(self.ask(f"POST {start}/runsync")["output"]["images"][0]["data"])
