"""Real servers from the system's packages. A test that needs a missing one is skipped."""

import json
import os
import shutil
import subprocess
import unittest

import httpx
from obstore.store import S3Store

from tests.support.processes import ROOT, Process, free_port

SEARCH_PATH = os.pathsep.join([os.environ["PATH"], "/usr/sbin", str(ROOT / ".tools" / "bin")])


def program(name):
    found = shutil.which(name, path=SEARCH_PATH)
    if found is None:
        if os.environ.get("REQUIRE_SERVERS"):
            raise AssertionError(f"{name} is not installed")
        raise unittest.SkipTest(f"{name} is not installed")
    return found


class Redis(Process):
    def __init__(self, folder, *options, port=None):
        port = port or free_port()
        command = [program("redis-server"), "--bind", "127.0.0.1", "--port", port, "--save", ""]
        super().__init__([*command, *options], folder, port)

    @property
    def url(self):
        return f"redis://127.0.0.1:{self.port}"

    def ask(self, *command):
        cli = [program("redis-cli"), "-p", str(self.port), *command]
        return subprocess.run(cli, capture_output=True, text=True, check=True).stdout.strip()


class S3(Process):
    """SeaweedFS with one bucket, and credentials that it checks."""

    def __init__(self, folder):
        port = free_port()
        self.settings = {
            "endpoint": f"http://127.0.0.1:{port}",
            "bucket": "pictures",
            "access_key": "test-access",
            "secret_key": "test-s3-secret",
        }
        credentials = [{"accessKey": "test-access", "secretKey": "test-s3-secret"}]
        identity = {"name": "test", "credentials": credentials, "actions": ["Admin"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        (folder / "weed").mkdir()
        self._filer = free_port()
        ports = {"s3.port": port, "filer.port": self._filer}
        ports |= {f"{part}.port": free_port() for part in ("master", "volume")}
        ports |= {f"{part}.port.grpc": free_port() for part in ("master", "volume", "filer", "s3")}
        command = [program("weed"), "server", "-s3", "-s3.config=s3.json", "-dir=weed"]
        command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.ip.bind=127.0.0.1"]
        command += ["-master.telemetry=false", "-s3.port.iceberg=0"]
        command += ["-master.volumeSizeLimitMB=1024", "-volume.max=50"]
        super().__init__([*command, *(f"-{k}={v}" for k, v in ports.items())], folder, port)

    def start(self, wait=True):
        super().start()
        httpx.post(f"http://127.0.0.1:{self._filer}/buckets/pictures/", timeout=60)
        bucket = S3Store(
            "pictures",
            endpoint=self.url,
            access_key_id="test-access",
            secret_access_key="test-s3-secret",
            client_options={"allow_http": True, "timeout": "90s"},
        )
        # One of the first writes waits some 15 s for the volumes.
        for _ in range(3):
            bucket.put("ready", os.urandom(6_000_000))
            bucket.delete("ready")
        return self


def chromium(folder, width=1280, height=900):
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = program("chromium")
    flags = ["headless", "disable-gpu", "disable-quic", "no-first-run", "disable-sync"]
    flags += ["disable-background-networking", "disable-component-update", "disable-dev-shm-usage"]
    flags += ["host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    flags += [f"user-data-dir={folder}/chromium", f"window-size={width},{height}"]
    for flag in flags + ["no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    return webdriver.Chrome(options, webdriver.ChromeService(program("chromedriver")))
