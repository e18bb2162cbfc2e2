"""No URL goes out, and no job is done, unless the file holds every byte."""

import json
import sys
import threading

from tests.storage.standin import StandIn
from tests.support.case import GatewayCase
from tests.support.processes import ROOT, until
from tests.support.workers import b64, envelope, picture

PAUSE_AT = 6_000_000


class HalfWritten:
    def pause_in(self, body, kind="application/json", **config):
        """Start a gateway whose worker stops in mid-reply, until `self.resume` is set."""
        self.resume = threading.Event()
        self.addCleanup(self.resume.set)

        def answer(call):
            call.start(headers=[("Content-Length", len(body))], kind=kind)
            call.send(body[:PAUSE_AT])
            self.resume.wait(30)
            call.send(body[PAUSE_AT:])

        self.start_pool(self.worker(answer), **config)

    def test_the_folder_goes_while_an_image_arrives(self):
        image = picture(9_000_000)
        self.pause_in(json.dumps(envelope({"x_base64": b64(image)})).encode(), **self.settings())
        reply = self.post_later()
        until(lambda: any(path.stat().st_size for path in self.gateway.images.glob(".*.part")))
        self.gateway.images.rename(self.folder / "lost")
        self.gateway.images.mkdir(exist_ok=True)
        self.resume.set()
        self.assertEqual(reply.result().status_code, 503)
        self.assertEqual(self.outcome(reply.result()), "storage_failed")
        # The folder's check may have seen it missing, and is made again each second.
        url = until(lambda: self.post().json()["data"])["x_url"]
        self.assertTrue(self.http.get(url).content == image)


class InAFolder(HalfWritten, GatewayCase):
    def settings(self):
        return {}

    def test_a_whole_image_goes_before_the_end_of_its_reply(self):
        data = {"x_base64": b64(picture()), "y_base64": b64(picture(2_200_000))}
        self.pause_in(json.dumps(envelope({**data, "text": "x" * PAUSE_AT})).encode())
        reply = self.post_later()
        until(lambda: next(self.gateway.images.glob("*.png"), None)).unlink()
        self.resume.set()
        self.assertEqual(reply.result().status_code, 503)
        until(lambda: not self.gateway.stored())

    def test_a_jobs_result_is_written_again_if_its_file_goes_meanwhile(self):
        film, stall = picture(9_000_000), self.folder / "stall"
        prefix = [sys.executable, ROOT / "tests/support/stalling_disk.py", stall]
        worker = self.worker(lambda call: (stall.touch(), call.reply(film, kind="video/mp4")))
        self.start({"workers": [worker.url], "jobs": {}}, prefix=prefix)
        reply = self.post_later(headers={"Idempotency-Key": "k"})
        until(lambda: next((self.folder / "state").glob("*.result"), None)).unlink()
        stall.unlink()
        self.assertTrue(reply.result().content == film)
        self.assertEqual(len(worker.calls), 1)


class InABucket(HalfWritten, GatewayCase):
    def settings(self):
        self.s3 = StandIn()
        self.addCleanup(self.s3.stop)
        return {"images": {"s3": self.s3.settings}}

    def test_offload_comes_back_although_nothing_can_be_deleted(self):
        worker = self.worker(lambda call: call.reply(envelope({"x_base64": b64(picture())})))
        self.start_pool(worker, **self.settings())
        self.s3.refusals = dict.fromkeys(("PUT", "POST", "DELETE"), (403, "AccessDenied"))
        self.assertEqual(self.post().status_code, 503)
        until(lambda: self.http.get("/readyz").json()["image_store"] == "down")
        del self.s3.refusals["PUT"]
        until(lambda: self.post().status_code == 200)
        self.assertLogged("PUT got 403 AccessDenied")
