"""Installs hairproxy outside the checkout in each supported way, and runs a request through it."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from tests.support.processes import Process, free_port, listening, until  # noqa: E402
from tests.support.workers import Worker, b64, envelope, picture  # noqa: E402


def run(*command, cwd):
    subprocess.run([*map(str, command)], cwd=cwd, check=True, stdout=subprocess.DEVNULL)


def check_serves(port, admin_port, image):
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/api/v1/hair/grow", b"photo") as reply:
        url = json.load(reply)["data"]["x_url"]
    assert urllib.request.urlopen(url).read() == image
    for file in (ROOT / "hairproxy/admin/page").iterdir():
        page = f"http://127.0.0.1:{admin_port}/{file.name.removesuffix('index.html')}"
        assert urllib.request.urlopen(page).read()


def check_install(folder, *source):
    folder.mkdir()
    run(sys.executable, "-m", "venv", "venv", cwd=folder)
    scripts = folder / "venv/bin"
    run(scripts / "pip", "install", "--quiet", *source, cwd=folder)
    image, port, admin_port = picture(), free_port(), free_port()
    config = {
        "listen": f"tcp:{port}:interface=127.0.0.1",
        "workers": [Worker(lambda call: call.reply(envelope({"x_base64": b64(image)}))).url],
        "admin": {"listen": f"tcp:{admin_port}:interface=127.0.0.1", "token": "t"},
    }
    (folder / "config.json").write_text(json.dumps(config))
    arguments = ("hairproxy", "--config", "config.json")
    run(scripts / "hairproxy", "check", "--probe", *arguments[1:], cwd=folder)
    lua = "r.files('hairproxy.fleet') / 'scripts/lease.lua'"
    run(scripts / "python", "-c", f"import importlib.resources as r; open({lua})", cwd=folder)
    with Process([scripts / "twistd", "-n", "--pidfile=", *arguments], folder, port) as gateway:
        check_serves(port, admin_port, image)
        gateway.stop()
    run(scripts / "twistd", *arguments, cwd=folder)
    try:
        check_serves(port, admin_port, image)
    finally:
        os.kill(int((folder / "twistd.pid").read_text()), signal.SIGTERM)
        until(lambda: not listening(port) and not (folder / "twistd.pid").exists())
    print(f"{folder.name}: works in the foreground and as a daemon")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        temp = Path(name)
        run("git", "clone", "--quiet", ROOT, "clone", cwd=temp)
        run(sys.executable, "-m", "build", "--outdir", "dist", "clone", cwd=temp)
        check_install(temp / "wheel", *temp.glob("dist/*.whl"))
        check_install(temp / "git", f"git+file://{temp}/clone")
        check_install(temp / "editable", "--editable", temp / "clone")
