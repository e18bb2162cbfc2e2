"""What the bucket sends, and where to, under each setting and each AWS_* variable."""

import os
from unittest import mock

from hairproxy.config.load import parse
from hairproxy.config.values import ConfigError
from hairproxy.gateway.backends import image_store
from tests.storage.standin import KEYS, StandIn
from tests.support.case import FolderCase

NAME = "0123456789abcdef0123456789abcdef.png"
AMBIENT_KEYS = {
    "AWS_ACCESS_KEY_ID": "ambient-access",
    "AWS_SECRET_ACCESS_KEY": "ambient-secret",
    "AWS_SESSION_TOKEN": "ambient-token",
}


class BucketCase(FolderCase):
    def setUp(self):
        super().setUp()
        self.s3 = StandIn()
        self.addCleanup(self.s3.stop)

    def bucket(self, settings=None, **environment):
        config = {"workers": ["http://127.0.0.1:1"], "static_dir": str(self.folder)}
        with mock.patch.dict(os.environ, environment):
            return image_store(parse({**config, "images": {"s3": settings or self.s3.settings}}))

    def store_one(self, bucket):
        bucket.write(NAME, [b"picture"], last=True)

    def upload(self, settings=None, **environment):
        """Return the request that stored a file."""
        self.store_one(self.bucket(settings, **environment))
        return self.s3.calls[-1]


class Addresses(BucketCase):
    def address(self, settings, **environment):
        # As a proxy, the stand-in gets requests for any host, with no name to look up.
        proxy = {"HTTP_PROXY": self.s3.url, "NO_PROXY": "", "no_proxy": ""}
        call = self.upload({"bucket": "pictures", **KEYS, **settings}, **proxy, **environment)
        return call.target.removesuffix(f"/annotations/{NAME}")

    def test_the_bucket_is_in_the_path_by_default(self):
        self.assertEqual(
            self.address({"endpoint": "http://localhost:9"}), "http://localhost:9/pictures"
        )

    def test_a_virtual_address_holds_the_bucket_once(self):
        for host in ("localhost", "pictures.localhost", "Pictures.localhost"):
            settings = {"endpoint": f"http://{host}:9/", "addressing": "virtual"}
            self.assertEqual(self.address(settings), "http://pictures.localhost:9")

    def test_a_host_that_only_starts_like_the_bucket(self):
        settings = {"endpoint": "http://pictures-eu.localhost", "addressing": "virtual"}
        self.assertEqual(self.address(settings), "http://pictures.pictures-eu.localhost")

    def test_an_ip_address_keeps_the_bucket_in_the_path(self):
        settings = {"endpoint": "http://127.0.0.1:9", "addressing": "virtual"}
        self.assertEqual(self.address(settings), "http://127.0.0.1:9/pictures")

    def test_an_endpoint_from_the_environment_can_be_virtual(self):
        address = self.address({"addressing": "virtual"}, AWS_ENDPOINT_URL="http://localhost:9")
        self.assertEqual(address, "http://pictures.localhost:9")

    def test_the_environment_picks_the_addressing_only_if_the_config_does_not(self):
        virtual = {"AWS_VIRTUAL_HOSTED_STYLE_REQUEST": "true"}
        settings = {"endpoint": "http://localhost"}
        self.assertEqual(self.address(settings, **virtual), "http://pictures.localhost")
        settings["addressing"] = "path"
        self.assertEqual(self.address(settings, **virtual), "http://localhost/pictures")

    def test_a_bucket_that_cannot_be_in_a_host_name_is_refused(self):
        settings = {"bucket": "a b", "endpoint": "http://localhost", "addressing": "virtual"}
        error = self.assertRaises(ConfigError, self.bucket, {**settings, **KEYS})
        self.assertIn("images.s3", str(error))


class Environment(BucketCase):
    def test_no_variable_overrides_a_setting(self):
        elsewhere = "http://127.0.0.1:1"
        for name, value in {
            **dict.fromkeys(("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"), elsewhere),
            **dict.fromkeys(("AWS_BUCKET", "AWS_BUCKET_NAME", "AWS_TOKEN", *AMBIENT_KEYS), "other"),
            **dict.fromkeys(("AWS_REGION", "AWS_DEFAULT_REGION"), "other"),
            "AWS_SKIP_SIGNATURE": "true",
            "AWS_S3_EXPRESS": "true",
            "AWS_VIRTUAL_HOSTED_STYLE_REQUEST": "true",
            "AWS_ALLOW_HTTP": "false",
        }.items():
            call = self.upload({**self.s3.settings, "region": "own-1"}, **{name: value})
            self.assertEqual(call.target, f"/pictures/annotations/{NAME}", name)
            self.assertRegex(call.headers["authorization"], r"=own-access/\d+/own-1/", name)
            self.assertNotIn("x-amz-security-token", call.headers, name)

    def test_what_the_config_leaves_out_comes_from_the_environment(self):
        place = {"AWS_ENDPOINT_URL_S3": self.s3.url, "AWS_REGION": "ambient-1"}
        place["AWS_ENDPOINT_URL"] = "http://127.0.0.1:1"
        call = self.upload({"bucket": "pictures"}, **place, **AMBIENT_KEYS)
        self.assertRegex(call.headers["authorization"], r"=ambient-access/\d+/ambient-1/")
        self.assertEqual(call.headers["x-amz-security-token"], "ambient-token")

    def test_the_region_when_nothing_names_one(self):
        self.assertIn("/us-east-1/", self.upload().headers["authorization"])

    def test_half_a_key_in_the_environment_is_refused(self):
        settings = {"bucket": "pictures", "endpoint": self.s3.url}
        error = self.assertRaises(ConfigError, self.bucket, settings, AWS_ACCESS_KEY_ID="a")
        self.assertIn("SecretAccessKey", str(error))


class Faults(BucketCase):
    def test_removing_needs_no_bulk_delete(self):
        self.store_one(bucket := self.bucket())
        bucket.remove(NAME)
        self.assertEqual(self.s3.objects, {})

    def test_a_bucket_that_refuses_deletes_still_takes_files(self):
        self.s3.refusals = dict.fromkeys(("DELETE", "POST"), (403, "AccessDenied"))
        bucket = self.bucket()
        self.assertRaises(OSError, bucket.remove, NAME)
        self.assertGreater(bucket.free_bytes(), 0)

    def test_a_bucket_is_down_until_it_takes_a_write(self):
        self.s3.refusals = {"PUT": (403, "AccessDenied")}
        self.assertRaises(OSError, self.store_one, bucket := self.bucket())
        self.assertRaises(OSError, bucket.free_bytes)
        self.s3.refusals = {}
        self.assertGreater(bucket.free_bytes(), 0)

    def test_an_error_gives_the_code_and_no_secret_or_file_name(self):
        bucket = self.bucket({"bucket": "pictures", "endpoint": self.s3.url}, **AMBIENT_KEYS)
        for method, status, code, work in (
            ("PUT", 403, "SignatureDoesNotMatch", lambda: self.store_one(bucket)),
            ("PUT", 404, "NoSuchBucket", lambda: self.store_one(bucket)),
            ("PUT", 400, "ExpiredToken", bucket.free_bytes),
            ("GET", 403, "AccessDenied", lambda: list(bucket.entries())),
            ("GET", 404, "NoSuchKey", lambda: bucket.read(NAME, 0, 1)),
            ("DELETE", 405, "MethodNotAllowed", lambda: bucket.remove(NAME)),
        ):
            self.s3.refusals = {method: (status, code)}
            error = self.assertRaises(OSError, work)
            self.assertEqual(str(error), f"bucket pictures: {method} got {status} {code}")

    def test_an_error_with_no_answer_says_why(self):
        bucket = self.bucket({**self.s3.settings, "endpoint": "http://127.0.0.1:1"})
        error = self.assertRaises(OSError, self.store_one, bucket)
        self.assertRegex(str(error), "^bucket pictures: PUT failed: Connection refused$")
