"""Variants of a 1024-pixel photo: beside bare libvips, a plain download and thumbor.

thumbor pins its libraries, so install it in an environment of its own and put that on PATH.
"""

import contextlib
import os
import socket
import time
import unittest
from functools import partial

import pyvips
from matplotlib.cbook import get_sample_data
from PIL import Image, ImageChops

from bench.rig import ALONE, report
from hairproxy.images.names import URL_PREFIX, new_name
from tests.support.case import read_reply
from tests.support.pictures import noise, opened, saved
from tests.support.processes import Process, free_port
from tests.support.servers import program

SIDE = 1024
WIDTHS = {"thumb": 256, "full": SIDE}
QUALITY = 80
FIRST_REQUESTS = 5


def photo():
    """With grain, which is what makes a worker's PNG large."""
    portrait = Image.open(get_sample_data("grace_hopper.jpg")).resize((SIDE, SIDE))
    grain = noise(SIDE, SIDE).point(lambda value: value // 10)
    return saved(ImageChops.add(portrait, grain))


def bare_libvips(path, width):
    """On the gateways' core, from the file to bytes in memory."""
    with_load = os.sched_getaffinity(0)
    pin({0})
    began = time.perf_counter()
    pyvips.Image.thumbnail(str(path), width, size="down").webpsave_buffer(Q=QUALITY, keep="none")
    seconds = time.perf_counter() - began
    pin(with_load)
    return seconds


def pin(cores):
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), cores)


def thumbor(rig):
    """It reads the same folder, and keeps its results on disk as hairproxy does."""
    settings = {
        "LOADER": "thumbor.loaders.file_loader",
        "FILE_LOADER_ROOT_PATH": str(rig.images),
        "STORAGE": "thumbor.storages.no_storage",
        "RESULT_STORAGE": "thumbor.result_storages.file_storage",
        "RESULT_STORAGE_FILE_STORAGE_ROOT_PATH": str(rig.folder / "thumbor"),
        "RESULT_STORAGE_STORES_UNSAFE": True,
        "WEBP_QUALITY": QUALITY,
    }
    path, port = rig.folder / "thumbor.conf", free_port()
    path.write_text("".join(f"{key} = {value!r}\n" for key, value in settings.items()))
    command = [*ALONE, program("thumbor"), "-i", "127.0.0.1", "-p", port, "-c", path]
    return Process(command, rig.folder, port)


def fetch(port, path, width):
    """Return the seconds that it took."""
    with socket.create_connection(("127.0.0.1", port)) as client:
        began = time.perf_counter()
        client.sendall(f"GET {path} HTTP/1.1\r\nHost: h\r\n\r\n".encode())
        reply = read_reply(client)
        seconds = time.perf_counter() - began
    image = opened(reply.content)
    assert (image.format, image.width) == ("WEBP", width)
    return seconds


def variants(rig):
    pyvips.cache_set_max(0)
    pyvips.concurrency_set(1)
    content = photo()
    named = {name: {"width": width, "quality": QUALITY} for name, width in WIDTHS.items()}
    with contextlib.ExitStack() as stack:
        config = {**rig.pool_config(), "images": {"variants": named}}
        servers = {"hairproxy": stack.enter_context(rig.hairproxy(config))}
        try:
            servers["thumbor"] = stack.enter_context(thumbor(rig))
        except unittest.SkipTest:
            print("variants: thumbor is not on PATH, so it is left out")
        for variant in WIDTHS:
            compare(rig, servers, content, variant)


def compare(rig, servers, content, variant):
    width = WIDTHS[variant]
    paths = {
        "hairproxy": f"{URL_PREFIX}{{}}?variant={variant}",
        "thumbor": f"/unsafe/fit-in/{width}x0/filters:format(webp)/{{}}",
    }

    def store(content):
        with open(rig.images / (name := new_name(content)), "wb") as file:
            file.write(content)
            os.fsync(file.fileno())
        return name

    def first(name):
        took = {
            who: fetch(one.port, paths[who].format(name), width) for who, one in servers.items()
        }
        return {**took, "libvips": bare_libvips(rig.images / name, width)}

    first(name := store(content))  # It warms each of them up.
    turns = [first(store(content)) for _ in range(FIRST_REQUESTS * rig.rounds)]
    times = {who: [turn[who] * 1000 for turn in turns] for who in turns[0]}
    urls = {who: one.url + paths[who].format(name) for who, one in servers.items()}
    made = rig.http.get(urls["hairproxy"]).content
    sizes = f"{len(content) / 1e6:.1f} MB to {len(made) / 1e3:.0f} KB"
    report(f"variants: first {variant}, {sizes}", times, "ms")

    def rate(url):
        return rig.wrk(url, 4, seconds=1).rate

    urls["plain download"] = servers["hairproxy"].url + URL_PREFIX + store(made)
    rates = rig.interleave({who: partial(rate, url) for who, url in urls.items()})
    report(f"variants: later {variant}", rates, "req/s")


WORKLOADS = [variants]
