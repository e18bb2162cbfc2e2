"""Runs one gateway at a time alone on core 0. The load and the upstreams share core 1."""

import contextlib
import json
import os
import re
import statistics
import subprocess
import sys
import time
import uuid
from pathlib import Path
from typing import NamedTuple

import httpx

from bench.worker import CannedWorker
from tests.support.case import GROW
from tests.support.keys import bearer, jwt_settings
from tests.support.processes import Gateway, Process, free_port
from tests.support.servers import program

PEERS = Path(__file__).parent / "peers"
SMALL = "/api/v1/small"
ALONE = ["taskset", "-c", "0"]
UPLOAD_BYTES = 2_000_000


class Load(NamedTuple):
    rate: float
    median_ms: float
    p99_ms: float


class Rig:
    def __init__(self, folder, stack, seconds, rounds):
        self.folder, self.seconds, self.rounds = folder, seconds, rounds
        self.images = folder / "images"
        self.images.mkdir()
        self.worker = CannedWorker()
        self.jwt = jwt_settings(folder)
        self.token = bearer(roles=["teacher"], exp=int(time.time()) + 86400)
        self.upload = os.urandom(UPLOAD_BYTES)
        (folder / "upload").write_bytes(self.upload)
        self.post = f'wrk.method = "POST"; wrk.body = io.open("{folder}/upload", "rb"):read("*a")'
        self.http = stack.enter_context(httpx.Client(timeout=120, verify=False, trust_env=False))
        self.service = stack.enter_context(self.small_service())

    def small_service(self, tls=None):
        return self.canned_service({"/": f'["{"x" * 400}"]'}, tls)

    def canned_service(self, replies, tls=None):
        """nginx, with a JSON reply for each prefix. `tls` is a key and a certificate."""
        port = free_port()
        places = "".join(
            f"location {at} {{ return 200 '{body}'; }}" for at, body in replies.items()
        )
        (path := self.folder / f"small-{port}.conf").write_text(
            f"daemon off; master_process off; pid {path}.pid; error_log stderr; events {{}} "
            "http { access_log off; keepalive_requests 10000000; default_type application/json; "
            f"server {{ listen 127.0.0.1:{port} {nginx_tls(tls)}; {places} }} }}"
        )
        return Process([program("nginx"), "-c", path], self.folder, port)

    def pool_config(self, slots=8):
        return {
            "workers": [self.worker.url],
            "shared_password": "benchmark-password",
            "public_base_url": "https://x",
            "static_dir": str(self.images),
            "dispatch": {"per_worker_concurrency": slots},
        }

    def edge_config(self):
        return {
            "upstreams": {"small": self.service.url},
            "routes": [{"prefix": SMALL, "upstream": "small"}],
            "jwt": self.jwt,
            "rate_limit": {"per_second": 1_000_000, "burst": 1_000_000},
        }

    @contextlib.contextmanager
    def _running(self, process):
        # Emptied, not removed: some file systems make files slowly just after many were removed.
        for used in (self.images, self.folder / "state"):
            for file in used.glob("*"):
                os.truncate(file, 0)
            if used.exists():
                used.rename(self.folder / f"used-{uuid.uuid4()}")
        self.images.mkdir()
        os.sync()  # The last gateway's unwritten files are not this one's to wait for.
        with process:
            time.sleep(0.2)
            yield process
        process.log_path.unlink()

    def hairproxy(self, config, **options):
        return self._running(Gateway(config, self.folder, prefix=ALONE, **options))

    def gateway(self, name, slots=8, edge=False, tls=None):
        """With `tls`, a key and a certificate, it listens on HTTPS."""
        port, folder, key = free_port(), self.folder, self.jwt["public_key_file"]
        if name == "hairproxy":
            config = self.edge_config() if edge else self.pool_config(slots)
            if tls:
                config["listen"] = (
                    f"ssl:{port}:interface=127.0.0.1:privateKey={tls[0]}:certKey={tls[1]}"
                )
            return self.hairproxy(config, port=port)
        values = {"TMP": folder, "OUT": self.images, "PORT": port, "SLOTS": slots}
        values |= {"SMALL": self.service.port, "WORKER": self.worker.port, "TLS": nginx_tls(tls)}
        for file in ("nginx_lua.conf", "haproxy.cfg"):
            text = re.sub(r"@(\w+)@", lambda m: str(values[m[1]]), (PEERS / file).read_text())
            (folder / file).write_text(text)
        (folder / "peer.json").write_text(json.dumps(self.pool_config(slots)))
        env = {
            "PEER_CONFIG": "peer.json",
            "PEER_PUBLIC_KEY": key,
            "PEER_SMALL_URL": self.service.url,
        }
        uvicorn = [sys.executable, "-m", "uvicorn", "--no-access-log", "--app-dir", PEERS]
        upstreams = (self.worker.url, self.service.url)
        command = {
            "fastapi": [*uvicorn, "fastapi_plain:app", "--port", port],
            "aiohttp": [
                sys.executable,
                PEERS / "aiohttp_tuned.py",
                port,
                *upstreams,
                self.images,
                key,
                *(tls or ()),
            ],
            "nginx": [program("nginx"), "-c", folder / "nginx_lua.conf"],
            "haproxy": [program("haproxy"), "-db", "-f", folder / "haproxy.cfg"],
        }[name]
        return self._running(Process([*ALONE, *command], folder, port, env))

    def wrk(self, url, connections, script="", headers=(), seconds=None):
        (path := self.folder / f"script-{free_port()}.lua").write_text(script)
        command = [program("wrk"), "-t1", f"-c{connections}", f"-d{seconds or self.seconds}s"]
        command += [f"-H{name}: {value}" for name, value in dict(headers).items()]
        command += ["--latency", "--timeout", "60s", "-s", path, url]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        assert "Non-2xx" not in report and "Socket errors" not in report, report

        def milliseconds(percent):
            value, unit = re.search(rf"\s{percent}%\s+([\d.]+)(\w+)", report).groups()
            return float(value) * {"us": 0.001, "ms": 1, "s": 1000}[unit]

        return Load(
            float(re.search(r"Requests/sec:\s+([\d.]+)", report)[1]),
            milliseconds(50),
            milliseconds(99),
        )

    def small(self, base, connections=16, script="", path=SMALL):
        return self.wrk(base + path, connections, script, self.token)

    def uploads(self, base, connections=4, **options):
        return self.wrk(base + GROW, connections, self.post, **options)

    def checked_urls(self, base, image):
        """Post once, and see that every URL in the reply holds the image."""
        reply = self.http.post(base + GROW, content=self.upload).text
        urls = [base + path for path in re.findall(r'https://x([^"]+)', reply.replace("\\/", "/"))]
        assert urls and all(self.http.get(url).content == image for url in urls), reply[:300]
        return urls

    def interleave(self, measures):
        """Run each measure once a round. Return each one's results, round by round."""
        rounds = [{name: one() for name, one in measures.items()} for _ in range(self.rounds)]
        return {name: [one[name] for one in rounds] for name in measures}


def nginx_tls(tls):
    """The end of a `listen` line."""
    return f"ssl; ssl_certificate_key {tls[0]}; ssl_certificate {tls[1]}" if tls else ""


def figure(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def report(title, results, unit):
    """Print a table row of medians, each with the first entry's median ratio to it."""
    ours, cells, ratios = next(iter(results.values())), [], {}
    for name, values in results.items():
        ratios[name] = statistics.median(a / b for a, b in zip(ours, values, strict=True))
        ratio = "" if values is ours else f" ({ratios[name]:.2f}×)"
        cells.append(f"{name} {figure(statistics.median(values))}{ratio}")
    print(f"| {title} | {unit} | {' | '.join(cells)} |", flush=True)
    return {name: statistics.median(values) for name, values in results.items()}
