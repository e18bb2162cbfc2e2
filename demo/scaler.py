"""Starts and stops stand-in workers as `hairproxy_workers_wanted` asks. To rent real ones, change
`start` and `stop`; a real box would send its own heartbeats.

    ADMIN_TOKEN=... DEMO_PASSWORD=... python -m demo.scaler http://127.0.0.1:8081 UPSTREAM
"""

import argparse
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.request


def start() -> tuple[str, subprocess.Popen[bytes]]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [
            sys.executable,
            "-m",
            "uvicorn",
            "demo.worker:app",
            "--fd",
            f"{listener.fileno()}",
        ]
        process = subprocess.Popen(command, pass_fds=[listener.fileno()])
        return f"http://127.0.0.1:{listener.getsockname()[1]}", process


def stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    process.wait()


def call(method: str, url: str, body: object = None) -> str:
    headers = {"Authorization": f"Bearer {os.environ['ADMIN_TOKEN']}"}
    data = None if body is None else json.dumps(body).encode()
    with urllib.request.urlopen(
        urllib.request.Request(url, data, headers, method=method), timeout=10
    ) as reply:
        return str(reply.read().decode())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("admin")
    parser.add_argument("upstream")
    parser.add_argument("--most", type=int, default=2, help="workers at once")
    parser.add_argument("--every", type=float, default=5, help="seconds between looks")
    parser.add_argument("--linger", type=float, default=60, help="seconds to keep a spare worker")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    workers = f"{options.admin}/api/upstreams/{options.upstream}/workers"
    gauge = rf'workers_wanted{{upstream="{re.escape(options.upstream)}"}} (\d+)'
    running: dict[str, subprocess.Popen[bytes]] = {}
    leaving: dict[str, subprocess.Popen[bytes]] = {}
    all_needed_at = time.monotonic()
    try:
        while True:
            (wanted,) = map(int, re.findall(gauge, call("GET", f"{options.admin}/metrics")))
            running.update(start() for _ in range(min(wanted, options.most) - len(running)))
            if wanted >= len(running):
                all_needed_at = time.monotonic()
            elif time.monotonic() - all_needed_at > options.linger:
                leaving.update([running.popitem()])
            for url in running:
                call("PUT", workers, {"url": url})
            for url in list(leaving):
                if not json.loads(call("DELETE", workers, {"url": url}))["busy"]:
                    stop(leaving.pop(url))
            time.sleep(options.every)
    finally:
        for process in (running | leaving).values():
            stop(process)


if __name__ == "__main__":
    main()
