"""The official clients can still read a stream once it has been rewritten."""

import json

from twisted.trial.unittest import SynchronousTestCase

from tests.images.reference import PICTURE, link, rewrite_events, sent
from tests.support.sdks import gemini_client, openai_client
from tests.support.workers import Worker

URL = link(PICTURE)


class Streams(SynchronousTestCase):
    def serve(self, rules, *events):
        text = "".join(f"data: {json.dumps(event)}\r\n\r\n" for event in events)
        body = rewrite_events(sent(text), rules)
        worker = Worker(lambda call: call.reply(body, kind="text/event-stream"))
        self.addCleanup(worker.stop)
        return worker.url

    def test_openai_images(self):
        kinds = ("image_generation.partial_image", "image_generation.completed")
        url = self.serve("openai", *({"type": kind, "b64_json": "IMG"} for kind in kinds))
        with openai_client(base_url=url) as client:
            events = list(client.images.generate(prompt="a", stream=True))
        self.assertEqual([(one.type, one.url) for one in events], [(kind, URL) for kind in kinds])

    def test_openai_responses(self):
        item = {"id": "i", "type": "image_generation_call", "result": "IMG"}
        url = self.serve(
            "openai",
            {"type": "response.created", "response": {"output": []}},
            {"type": "response.image_generation_call.partial_image", "partial_image_b64": "IMG"},
            {"type": "response.completed", "response": {"output": [item]}},
        )
        with (
            openai_client(base_url=url) as client,
            client.responses.stream(model="m", input="a") as stream,
        ):
            _, partial, last = stream
        self.assertEqual((partial.partial_image_url, last.response.output[0].result), (URL, URL))

    def test_gemini(self):
        parts = [{"text": "Here"}, {"inlineData": {"mimeType": "image/png", "data": "IMG"}}]
        url = self.serve("gemini", *({"candidates": [{"content": {"parts": [p]}}]} for p in parts))
        options = {"base_url": url}
        with gemini_client(options) as client:
            text, image = client.models.generate_content_stream(model="m", contents="a")
        self.assertEqual((text.text, image.parts[0].file_data.file_uri), ("Here", URL))
