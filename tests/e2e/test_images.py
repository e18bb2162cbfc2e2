"""Offload, and the serving and clean-up of what it stores."""

import base64
import gzip
import json
import os
import re
import sys
import time
import uuid
import zlib
from urllib.parse import urlsplit

from hairproxy.images.names import new_name
from tests.support.case import GatewayCase, post_head
from tests.support.processes import ROOT, until
from tests.support.workers import Gate, b64, envelope, picture

BASE = "https://hair.example"


class ImageCase(GatewayCase):
    def serve(self, body, headers=(), **config):
        self.gpu = self.worker(lambda call: call.reply(body, headers=headers))
        self.start_pool(self.gpu, **config)

    def fetch(self, url, **options):
        return self.http.get(url.replace(BASE, ""), **options)


class Offload(ImageCase):
    def test_images_become_urls_and_the_rest_keeps_its_text(self):
        images = [picture(size) for size in (10, 700_000, 5_000_000)]
        kept = '"n": 1.10, "big": 12345678901234567890123, "odd": NaN, "s": "\\u00e9\\/é"'
        template = (
            '{"code":0, "data": {%s, "a_%%s": "%%s", "results": [{"b_%%s": ["%%s", "%%s"]}]}}'
        )
        template %= kept
        first, second, third = map(b64, images)
        sent = template % ("base64", first, "base64", second, third)
        self.serve(sent.encode(), [("ETag", '"old"')], public_base_url=BASE + "/")
        reply = self.post()
        urls = re.findall(
            r"https://hair\.example/static/annotations/[0-9a-f-]{36}\.png", reply.text
        )
        self.assertEqual(reply.text, template % ("url", urls[0], "url", *urls[1:]))
        self.assertNotIn("etag", reply.headers)
        self.assertTrue([self.fetch(url).content for url in urls] == images)
        self.assertEqual({uuid.UUID(name[:36]).version for name in self.gateway.stored()}, {8})

    def test_without_a_base_url_the_requests_own_origin_is_used(self):
        self.serve(envelope({"x_base64": b64(picture())}))
        forwarded = {"X-Forwarded-Proto": "https", "X-Forwarded-Host": "app.example"}
        for headers, origin in (({}, self.gateway.url), (forwarded, "https://app.example")):
            url = self.post(headers=headers).json()["data"]["x_url"]
            self.assertTrue(url.startswith(f"{origin}/static/annotations/"), url)
        self.assertEqual(self.post(headers={"Host": 'a"b'}).status_code, 400)

    def test_compressed_replies_are_inflated_up_to_a_limit(self):
        image = picture(900_000)
        text = json.dumps(envelope({"x_base64": b64(image)})).encode()
        self.serve(b"", limits={"reply_inflated_bytes": 2_000_000})

        def sending(body, encoding="gzip"):
            self.gpu.handler = lambda call: call.reply(
                body, headers=[("Content-Encoding", encoding)]
            )
            return self.post()

        members = gzip.compress(text[:1001]) + gzip.compress(text[1001:])
        for reply in (
            sending(gzip.compress(text)),
            sending(members),
            sending(zlib.compress(text), "deflate"),
        ):
            self.assertNotIn("content-encoding", reply.headers)
            self.assertTrue(self.fetch(reply.json()["data"]["x_url"]).content == image)
        bomb = gzip.compress(json.dumps(envelope({"x_base64": "A" * 3_000_000})).encode())
        for reply in (
            sending(bomb),
            sending(gzip.compress(text)[:-8]),
            sending(text),
            sending(text, "br"),
        ):
            self.assertUnavailable(reply, "retries_spent")
        until(lambda: len(self.gateway.stored()) == 3)

    def test_a_failed_attempt_leaves_no_file_and_names_the_field(self):
        self.serve(
            envelope({"good_base64": b64(picture(6_000_000)), "r": [{"\ud800_base64": "a b!"}]})
        )
        reply = self.post()
        self.assertUnavailable(reply, "retries_spent")
        detail = self.gateway.line(reply.headers["x-request-id"])["detail"]
        self.assertIn("data.r[].\\ud800_base64 is not base64", detail)
        until(lambda: self.gateway.stored() == [])

    def test_nothing_is_kept_for_a_client_that_left(self):
        body = envelope({"x_base64": b64(picture(5_000_000))})
        worker = self.worker(gate := Gate(lambda call: call.reply(body)))
        self.start_pool(worker)
        with self.connect(post_head(0, more="X-Request-Id: left\r\n")):
            until(lambda: worker.calls)
        self.health()
        gate.open()
        self.assertEqual(self.gateway.line("left")["outcome"], "client_gone")
        until(lambda: self.gateway.stored() == [])

    def test_a_200_mb_reply_is_streamed(self):
        block = base64.b64encode(os.urandom(750_000))

        def huge(call):
            call.start(headers=[("Transfer-Encoding", "chunked")])
            call.chunk(b'{"data": {"film_base64": "')
            for _ in range(200):
                call.chunk(block)
            call.chunk(b'"}}')
            call.chunk(b"")

        self.forked = False
        self.start_pool(self.worker(huge))
        before = self.gateway.peak_megabytes()
        self.assertIn("film_url", self.post().json()["data"])
        self.assertLess(self.gateway.peak_megabytes() - before, 40)
        (name,) = self.gateway.stored()
        self.assertEqual((self.gateway.images / name).stat().st_size, 150_000_000)

    def test_limits_on_nesting_and_text(self):
        self.serve(
            b'{"data": %b}' % (b"[" * 600 + b"]" * 600), limits={"reply_text_bytes": 100_000}
        )
        self.assertUnavailable(self.post(), "retries_spent")
        self.gpu.handler = lambda call: call.reply(envelope("x" * 100_000))
        self.assertUnavailable(self.post(), "retries_spent")
        self.gpu.handler = lambda call: call.reply(envelope({"x_base64": b64(picture(500_000))}))
        self.assertEqual(self.post().status_code, 200)

    def test_a_reply_that_is_not_json_passes_as_it_is(self):
        image = picture(1_000_000)
        self.start_pool(self.worker(lambda call: call.reply(image, kind="image/png")))
        self.assertTrue(self.post().content == image)
        self.until_health(workers_busy=0)


class DiskTrouble(ImageCase):
    def test_low_space_refuses_before_any_gpu_time(self):
        self.serve(envelope(), images={"min_free_bytes": 1 << 60})
        for _ in range(3):
            reply = self.post()
            self.assertEqual((reply.status_code, reply.json()["code"]), (503, 1007))
        self.assertEqual((self.outcome(reply), self.gpu.calls), ("storage_failed", []))
        self.assertLogged("min_free_bytes")
        self.assertEqual(self.gateway.log.count("min_free_bytes"), 1)

    def test_a_failed_write_blames_no_worker_and_leaves_no_file(self):
        body = envelope({"x_base64": b64(picture(3_000_000))})
        workers = [self.worker(lambda call: call.reply(body)) for _ in range(2)]
        config = {"workers": [one.url for one in workers], "limits": {"upload_memory_bytes": 1000}}
        self.start(config, prefix=["prlimit", "--fsize=1000000"])
        for reply in (self.post(), self.post(), self.post(b"x" * 2_000_000)):
            self.assertEqual((reply.status_code, self.outcome(reply)), (503, "storage_failed"))
        self.assertEqual(sum(len(one.calls) for one in workers), 2)
        self.assertEqual(self.health()["workers_online"], 2)
        self.assertLogged("cannot store or read images")
        self.assertEqual(self.gateway.log.count("cannot store or read images"), 1)
        until(lambda: self.gateway.stored() == [])

    def test_a_slow_disk_holds_the_url_but_not_the_slot_or_other_requests(self):
        def job(call):
            call.reply(envelope({"x_base64": b64(picture()) if call.body == b"image" else None}))

        stall = self.folder / "stall"
        stall.touch()
        prefix = [sys.executable, ROOT / "tests/support/stalling_disk.py", stall]
        worker = self.worker(job)
        self.start({"workers": [worker.url]}, prefix=prefix)
        held = self.post_later(b"image")
        until(lambda: worker.calls)
        self.assertEqual(self.post(b"text").json()["data"], {"x_url": None})
        self.assertFalse(held.done())
        stall.unlink()
        self.assertEqual(held.result().status_code, 200)


class Serving(ImageCase):
    def test_headers_ranges_and_conditions(self):
        image = picture(20_000_000)
        self.serve(envelope({"x_base64": b64(image), "y_base64": b64(b"<svg onload='x()'/>")}))
        data = self.post().json()["data"]
        url, size = data["x_url"], len(image)
        reply = self.fetch(url)
        self.assertTrue(reply.content == image)
        self.assertEqual(reply.headers["content-type"], "image/png")
        self.assertEqual(reply.headers["x-content-type-options"], "nosniff")
        self.assertIn("private", reply.headers["cache-control"])
        self.assertTrue(data["y_url"].endswith(".bin"))
        self.assertEqual(
            self.fetch(data["y_url"]).headers["content-type"], "application/octet-stream"
        )
        self.assertEqual(self.http.head(url).headers["content-length"], str(size))
        self.assertEqual(
            self.fetch(url, headers={"If-None-Match": reply.headers["etag"]}).status_code, 304
        )
        for asked, status, body in (
            ("2-5", 206, image[2:6]),
            ("9000000-", 206, image[9_000_000:]),
            ("-4", 206, image[-4:]),
            (f"{size - 1}-{size + 99}", 206, image[-1:]),
            ("0-1,0-1", 200, image),
            ("5-2", 200, image),
            ("x", 200, image),
        ):
            part = self.fetch(url, headers={"Range": f"bytes={asked}"})
            self.assertTrue((part.status_code, part.content) == (status, body), asked)
        beyond = self.fetch(url, headers={"Range": f"bytes={size}-"})
        self.assertEqual(
            (beyond.status_code, beyond.headers["content-range"]), (416, f"bytes */{size}")
        )
        stale = self.fetch(url, headers={"Range": "bytes=0-1", "If-Range": '"other"'})
        self.assertEqual(stale.status_code, 200)
        self.assertEqual(self.http.delete(url).status_code, 405)

    def test_only_images_are_served_and_only_ours_removed(self):
        folder = self.folder / "static/annotations"
        folder.mkdir(parents=True)
        legacy, old, fresh = f"{uuid.uuid4()}.png", new_name(picture()), new_name(picture())
        others = ["notes.txt", ".hidden", f".{fresh}.part"]
        for name in (legacy, old, fresh, f".{old}.part", *others):
            (folder / name).write_bytes(b"content")
        for name in (legacy, old, f".{old}.part", "notes.txt"):
            os.utime(folder / name, (1, time.time() - 8 * 86400))
        self.serve(envelope(), images={"cleanup_interval_seconds": 0.2})
        until(lambda: self.gateway.stored() == sorted([legacy, fresh, *others]))
        self.assertEqual(self.http.get(f"/static/annotations/{legacy}").content, b"content")
        for name in ("", old, *others, f"{legacy}/", f"sub/{legacy}"):
            self.assertEqual(self.http.get(f"/static/annotations/{name}").status_code, 404, name)
        self.assertEqual(self.raw("/static/annotations/../../x").status_code, 400)
        os.utime(folder / fresh, (1, 1))
        until(lambda: fresh not in self.gateway.stored())

    def test_signed_links_expire_and_survive_a_rotation(self):
        self.serve(envelope({"x_base64": b64(picture())}), images={"signing_key": "old-key"})
        url, other = (self.post().json()["data"]["x_url"] for _ in range(2))
        bare, query = url.split("?")
        self.assertEqual(self.fetch(url).status_code, 200)
        swapped = f"{bare}?{urlsplit(other).query}"
        for wrong in (
            bare,
            url[:-1],
            url.replace("expires=", "expires=9"),
            swapped,
            f"{bare}?expires=é",
        ):
            self.assertEqual(self.fetch(wrong).status_code, 403, wrong)
        self.reload(images={"signing_key": ["new-key", "old-key"], "url_ttl_seconds": 1})
        self.assertEqual(self.fetch(url).status_code, 200)
        brief = self.post().json()["data"]["x_url"]
        self.assertEqual(self.fetch(brief).status_code, 200)
        until(lambda: self.fetch(brief).status_code == 403)
        self.reload(images={"signing_key": "new-key"})
        self.assertEqual(self.fetch(url).status_code, 403)
        self.assertNotIn(query, self.gateway.log)
        self.assertNotIn(bare.rpartition("/")[2], self.gateway.log)
