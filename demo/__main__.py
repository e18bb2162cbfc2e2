"""Starts stand-in workers and a gateway, prints what to try, and stops them on Ctrl-C."""

import contextlib
import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image, ImageDraw

from hairproxy.auth.development import ensure_key_pair, sign_token
from hairproxy.config.load import WORKER_PATHS

BIN = Path(sys.executable).parent
ROOT = Path(__file__).resolve().parent.parent
START_SECONDS = 60
WORKFLOW = {"file": "demo/sketch.json", "inputs": {"photo": "1.image", "seed": "2.seed"}}


def usable_port(preferred: int) -> int:
    try:
        listener = socket.create_server(("127.0.0.1", preferred))
    except OSError:
        listener = socket.create_server(("127.0.0.1", 0))
    with listener:
        return int(listener.getsockname()[1])


def draw_face(path: Path) -> None:
    face = Image.new("RGB", (480, 600), "#dfe8f0")
    pen = ImageDraw.Draw(face)
    pen.ellipse((95, 60, 385, 380), "#4a3426")
    pen.ellipse((115, 120, 365, 480), "#efc7a4")
    for x in (190, 290):
        pen.line((x - 26, 240, x + 26, 240), "#4a3426", 7)
        pen.ellipse((x - 11, 262, x + 11, 284), "#2b2b2b")
    pen.line((240, 290, 224, 358, 252, 358), "#b98a66", 5)
    pen.arc((185, 360, 295, 425), 20, 160, "#a8453f", 7)
    face.save(path)


def start(
    stack: contextlib.ExitStack, port: int, *command: object, quiet: bool = False
) -> subprocess.Popen[bytes]:
    output = subprocess.DEVNULL if quiet else None
    # In a session of its own, so that Ctrl-C reaches only us, and they stop in order.
    child = subprocess.Popen(
        [*map(str, command)], cwd=ROOT, stdout=output, stderr=output, start_new_session=True
    )
    stack.callback(child.wait)
    stack.callback(child.terminate)
    deadline = time.monotonic() + START_SECONDS
    while child.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
            return child
        time.sleep(0.05)
    sys.exit(f"{command[0]} did not start")


def run(stack: contextlib.ExitStack) -> None:
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="hairproxy-demo-")))
    port, admin_port, *worker_ports = map(usable_port, (8080, 8081, 28187, 28188))
    comfy_port, page_port = map(usable_port, (28189, 28190))
    os.environ["DEMO_PASSWORD"], admin_token = secrets.token_hex(16), secrets.token_hex(8)
    *open_paths, guarded = WORKER_PATHS
    route = {"offload": "suffix", "errors": "numeric", "max_body_bytes": 64 << 20}
    config = {
        "listen": f"tcp:{port}:interface=127.0.0.1",
        "workers": [f"http://127.0.0.1:{one}" for one in worker_ports],
        "shared_password": {"env": "DEMO_PASSWORD"},
        "static_dir": str(folder / "images"),
        "jwt": {"public_key_file": str(ensure_key_pair(folder))},
        "upstreams": {
            "comfy": {"kind": "comfyui", "workers": [f"http://127.0.0.1:{comfy_port}"]},
            "page": f"http://127.0.0.1:{page_port}",
        },
        "routes": [
            {"path": open_paths, "public": True, **route},
            {"path": "/sketch", "public": True, "upstream": "comfy", "workflow": WORKFLOW},
            {"path": "/", "public": True, "upstream": "page"},
        ],
        "jobs": {"dir": str(folder / "jobs")},
        "admin": {"listen": f"tcp:{admin_port}:interface=127.0.0.1", "token": admin_token},
    }
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    draw_face(photo := folder / "face.jpg")
    for one in worker_ports:
        start(
            stack, one, BIN / "uvicorn", "demo.worker:app", "--port", one, "--log-level", "warning"
        )
    start(stack, comfy_port, sys.executable, "-m", "demo.comfyui", comfy_port, folder / "comfyui")
    files = ("http.server", "--bind", "127.0.0.1", "--directory", "demo/page", page_port)
    start(stack, page_port, sys.executable, "-m", *files, quiet=True)
    twistd = (BIN / "twistd", "-n", "--pidfile=", "hairproxy", "--config", folder / "config.json")
    gateway = start(stack, port, *twistd)
    time.sleep(0.5)  # Its start-up lines come first.
    token = sign_token(folder, {"sub": "demo", "roles": ["user"]}, 86400)
    upload = f"-F image_file=@{photo} http://127.0.0.1:{port}"
    print(
        f"""
hairproxy is running in front of stand-in workers. To follow a picture through
the queue of a stand-in for ComfyUI, open this page:

  Page: http://127.0.0.1:{port}/

Or, in another terminal, upload a picture (this one, or your own), then open
the URL in the reply:

  curl -s {upload}{open_paths[0]}

This route is guarded, and answers 401 without a token:

  TOKEN={token}
  curl -s -H "Authorization: Bearer $TOKEN" {upload}{guarded}

Dashboard: http://127.0.0.1:{admin_port}/#token={admin_token}
Ctrl-C stops everything.
""",
        flush=True,
    )
    while gateway.poll() is None:
        time.sleep(0.2)
    sys.exit("the gateway stopped")


ENDINGS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def interrupt(*_: object) -> None:
    """Only once, or a second Ctrl-C would cut the clean-up short and leave the servers running."""
    for ending in ENDINGS:
        signal.signal(ending, lambda *_: None)
    raise KeyboardInterrupt


if __name__ == "__main__":
    for ending in ENDINGS:
        signal.signal(ending, interrupt)
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as children:
        run(children)
