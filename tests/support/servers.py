"""Real servers from the system's packages. A test that needs a missing one is skipped."""

import atexit
import functools
import json
import os
import shutil
import subprocess
import tempfile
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


@functools.cache
def _seaweed_filer():
    """One cluster for the whole run: for its first 15 s a master turns most writes away."""
    folder, port = tempfile.mkdtemp(prefix="hairproxy-"), free_port()
    atexit.register(shutil.rmtree, folder)
    ports = {"filer.port": port} | {f"{part}.port": free_port() for part in ("master", "volume")}
    ports |= {f"{part}.port.grpc": free_port() for part in ("master", "volume", "filer")}
    command = [program("weed"), "server", "-filer", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
    command += ["-master.peers=none", "-master.telemetry=false"]
    command += ["-master.volumeSizeLimitMB=1024", "-volume.max=50"]
    command += [f"-{name}={value}" for name, value in ports.items()]
    one_volume_a_bucket = {"WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}
    atexit.register(Process(command, folder, port, one_volume_a_bucket).start().kill)
    return f"127.0.0.1:{port}", ports["filer.port.grpc"]


class S3(Process):
    """An S3 server of SeaweedFS's, with a new bucket and credentials that it checks."""

    def __init__(self, folder):
        port = free_port()
        self.settings = {
            "endpoint": f"http://127.0.0.1:{port}",
            "bucket": f"pictures-{os.urandom(4).hex()}",
            "access_key": "test-access",
            "secret_key": "test-s3-secret",
        }
        credentials = [{"accessKey": "test-access", "secretKey": "test-s3-secret"}]
        identity = {"name": "test", "credentials": credentials, "actions": ["Admin"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        self._filer, grpc_port = _seaweed_filer()
        command = [program("weed"), "s3", "-config=s3.json", f"-filer={self._filer}.{grpc_port}"]
        command += ["-ip.bind=127.0.0.1", f"-port={port}", f"-port.grpc={free_port()}"]
        super().__init__([*command, "-port.iceberg=0"], folder, port)

    def start(self, wait=True):
        super().start()
        httpx.post(f"http://{self._filer}/buckets/{self.settings['bucket']}/", timeout=60)
        bucket = S3Store(
            self.settings["bucket"],
            endpoint=self.url,
            access_key_id="test-access",
            secret_access_key="test-s3-secret",
            client_options={"allow_http": True, "timeout": "90s"},
        )
        # The first write is let through, and the second waits until the master is ready.
        for _ in range(2):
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
