"""`?variant=` on a real gateway."""

import os
from pathlib import Path

import psutil

from hairproxy.config.load import parse
from hairproxy.gateway.backends import image_store
from hairproxy.images.names import URL_PREFIX, uuid_from
from tests.support.case import GatewayCase
from tests.support.pictures import noise, opened, raw_png, saved
from tests.support.processes import until
from tests.support.servers import S3
from tests.support.workers import b64

PHOTO = saved(noise())
THUMB = {"variants": {"thumb": {"width": 100}, "full": {"format": "jpeg"}}}


class VariantCase(GatewayCase):
    def start_with(self, images, **config):
        """The worker sends each upload back as an image."""
        worker = self.worker(lambda call: call.reply({"data": [{"b64_json": b64(call.body)}]}))
        return self.start_gpu(worker, route={"offload": "openai"}, images=images, **config)

    def url(self, content=PHOTO):
        return self.post(content).json()["data"][0]["url"]

    def get(self, url, variant="thumb", method="GET", **headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        target = f"{url}{'&' if '?' in url else '?'}variant={variant}"
        return self.http.request(method, target, headers=headers)


class Serving(VariantCase):
    def test_it_is_served_like_an_original(self):
        self.start_with(THUMB)
        head = self.get(url := self.url(), method="HEAD")
        reply = self.get(url)
        tag, size = reply.headers["etag"], len(reply.content)
        self.assertEqual(opened(reply.content).size, (100, 75))
        self.assertEqual((head.headers["etag"], head.headers["content-length"]), (tag, str(size)))
        self.assertEqual(reply.headers["content-type"], "image/webp")
        self.assertEqual(reply.headers["x-content-type-options"], "nosniff")
        self.assertEqual(self.get(url, "full").headers["content-type"], "image/jpeg")
        self.assertEqual(self.get(url, if_none_match=tag).status_code, 304)
        part = self.get(url, range="bytes=5-9", if_range=tag)
        self.assertEqual((part.status_code, part.content), (206, reply.content[5:10]))
        self.assertEqual(self.get(url, range=f"bytes={size}-").status_code, 416)
        self.assertEqual(self.http.get(url).content, PHOTO)
        self.assertEqual(self.get(url, "").content, PHOTO)

    def test_a_signature_covers_every_variant_and_nothing_else_opens_one(self):
        self.start_with({**THUMB, "signing_key": "key"})
        url = self.url()
        self.assertEqual([self.get(url, one).status_code for one in THUMB["variants"]], [200] * 2)
        for variant in ("thumb", "unknown"):
            self.assertError(self.get(url.partition("?")[0], variant), 403, "GW_FORBIDDEN")
        for name in self.gateway.stored()[1:]:
            self.assertEqual(self.http.get(URL_PREFIX + name).status_code, 404)

    def test_a_changed_setting_never_serves_the_old_picture(self):
        self.start_with(THUMB)
        old = self.get(url := self.url())
        self.assertEqual(old.headers["cache-control"], "private, no-cache")
        self.assertNotIn("last-modified", old.headers)
        self.reload(images={"variants": {"thumb": {"width": 40}}})
        tag = old.headers["etag"]
        new = self.get(url, if_none_match=tag, if_range=tag, range="bytes=5-9")
        self.assertEqual((new.status_code, opened(new.content).width), (200, 40))

    def test_errors_name_their_cause(self):
        self.start_with(THUMB)
        for content, variant, status, words in (
            (PHOTO, "huge", 404, "no such variant (there are: thumb, full)"),
            (b"fLaC" + bytes(200), "thumb", 400, "is not one of these: png, jpg"),
            (b"glTF\2\0" + bytes(200), "thumb", 400, "is not one of these"),
            (b"<svg>" + b" " * 200 + b"</svg>", "thumb", 400, "is not one of these"),
            (PHOTO[:-5000], "thumb", 400, "is damaged"),
            (raw_png(60_000, 60_000, bytes(9999)), "thumb", 400, "has 60000 by 60000 pixels"),
        ):
            reply = self.get(self.url(content), variant)
            self.assertEqual(reply.status_code, status)
            self.assertIn(words, reply.json()["error"]["message"])

    def test_a_full_disk_refuses_only_new_ones(self):
        self.start_with(THUMB)
        self.get(url := self.url())
        self.reload(images={**THUMB, "min_free_bytes": 1 << 60})
        until(lambda: self.post(PHOTO).status_code == 503)
        self.assertEqual(self.outcome(self.get(url, "full")), "storage_failed")
        self.assertEqual(self.get(url).status_code, 200)

    def test_a_reload_turns_them_on_for_earlier_images_and_keeps_libvips_out(self):
        gateway = self.start_with({})
        name = f"{uuid_from(os.urandom(16), '4')}.png"
        (gateway.images / name).write_bytes(PHOTO)
        urls = self.url(), URL_PREFIX + name
        self.assertIn("there are: none", self.get(urls[0]).text)
        self.assertEqual(gateway.info.children(), [])
        self.reload(images=THUMB)
        self.assertEqual([self.get(url).status_code for url in urls], [200, 200])
        self.assertNotIn("libvips", Path(f"/proc/{gateway.child.pid}/maps").read_text())

    def test_a_converter_is_replaced_and_does_not_outlive_the_gateway(self):
        gateway = self.start_with(THUMB)
        self.get(self.url())
        (first,) = gateway.info.children()
        first.kill()
        until(lambda: ended(first))
        self.assertEqual(self.get(self.url()).status_code, 200)
        (second,) = gateway.info.children()
        gateway.kill()
        until(lambda: ended(second))


def ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
    except psutil.NoSuchProcess:
        return True


class Lifetime:
    def test_two_instances_share_it_and_it_goes_with_its_original(self):
        images = {**THUMB, **self.store_settings()}
        other = self.start_with(images)
        gateway = self.start_with(images, admin=self.admin_settings())
        config = {"workers": ["http://127.0.0.1:1"], "static_dir": str(gateway.images)}
        store = image_store(parse({**config, "images": images}))
        kept, removed = self.url(), self.url()

        urls = [kept, kept.replace(gateway.url, other.url)] * 8
        replies = list(self.threads.map(self.get, urls))
        self.assertEqual(
            {(one.status_code, one.content) for one in replies}, {(200, replies[0].content)}
        )
        self.assertEqual(self.get(kept, range="bytes=-4").content, replies[0].content[-4:])
        self.assertEqual(self.get(removed).status_code, 200)
        self.assertEqual(len(list(store.entries())), 4)

        store.remove(removed.rpartition("/")[2])
        self.assertError(self.get(removed), 404, "GW_NOT_FOUND")
        self.reload(images=(images := {**images, "cleanup_interval_seconds": 0.1}))
        used = len(PHOTO) + len(replies[0].content)
        until(lambda: self.admin("GET", "/api/state").json()["storage"]["used_bytes"] == used)
        self.assertEqual(len(list(store.entries())), 2)
        self.reload(images={**images, "retention_days": 1e-9})
        until(lambda: not list(store.entries()))


class InAFolder(Lifetime, VariantCase):
    def store_settings(self):
        return {}


class InABucket(Lifetime, VariantCase):
    def store_settings(self):
        return {"s3": self.run_process(S3(self.folder)).settings}
