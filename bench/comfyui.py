"""A ComfyUI server's idle gap between prompts: with its own queue, and behind the gateway.

    python -m bench.comfyui http://127.0.0.1:8188 [URL ...]

The servers must be idle, and need no model. A gap runs from one prompt's `execution_success` to the
next one's `execution_start`, by the server's own clock, which counts whole milliseconds.
"""

import argparse
import itertools
import json
import os
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
from PIL import Image

from tests.support.comfyui_case import RealServer, chain, node, plain, save
from tests.support.comfyui_nodes import encoded
from tests.support.processes import Gateway, until

CLIENTS_PER_SERVER = 4
# Work that lasts long enough for the next request to be waiting when it ends.
SCALE = node("ImageScale", upscale_method="bilinear", width=256, height=256, crop="disabled")
WORK = (SCALE, node("ImageBlur", blur_radius=8, sigma=1.0), save("bench"))
GRAPHS = {
    "plain": (chain(plain(), *WORK), {"color": "1.color"}),
    "upload": (chain(node("LoadImage", image="photo.png"), *WORK), {"photo": "1.image"}),
}

http = httpx.Client(timeout=120, trust_env=False)


def new_color():
    return int.from_bytes(os.urandom(3))


def new_photo(kilobytes):
    side = int((kilobytes * 1000 / 3) ** 0.5)
    noise = Image.frombytes("RGB", (side, side), os.urandom(3 * side * side))
    return encoded(noise, compress_level=0)


def own_queue(urls, photos, count):
    """Photos are uploaded beforehand, as by a client that fills the queue."""
    for url in urls:
        graphs = [chain(plain(new_color()), *WORK) for _ in range(count)]
        for graph, photo in zip(graphs, photos, strict=False):
            file = {"image": (f"{os.urandom(8).hex()}.png", photo)}
            name = http.post(f"{url}/upload/image", files=file, data={"subfolder": "bench"})
            graph["1"] = node("LoadImage", image=f"bench/{name.json()['name']}")
        for graph in graphs:
            http.post(f"{url}/prompt", json={"prompt": graph, "client_id": "bench"})
        until(RealServer(url).idle, 600)


def through(gateway, urls, photos, count):
    def ask(number):
        headers = {"Idempotency-Key": os.urandom(8).hex()} if "jobs" in gateway.config else {}
        if photos:
            path, body = "/upload", {"files": {"photo": ("a.png", photos[number])}}
        else:
            path, body = "/plain", {"json": {"color": new_color()}}
        http.post(gateway.url + path, headers=headers, **body).raise_for_status()

    with ThreadPoolExecutor(CLIENTS_PER_SERVER * len(urls)) as clients:
        list(clients.map(ask, range(count * len(urls))))


def gaps(urls, run):
    """Those between the prompts that `run` makes."""

    def history(url):
        return http.get(f"{url}/history", params={"max_items": 2000}).json()

    before = {key for url in urls for key in history(url)}
    run()
    found = []
    for url in urls:
        times = [
            {kind: data["timestamp"] for kind, data in entry["status"]["messages"]}
            for key, entry in history(url).items()
            if key not in before
        ]
        pairs = itertools.pairwise(times)
        found += [late["execution_start"] - early["execution_success"] for early, late in pairs]
    return sorted(found)


def typical(values):
    """The mean of the middle half, which is finer than the clock."""
    return statistics.mean(values[len(values) // 4 : -len(values) // 4])


def compare(gateway, urls, kilobytes, count):
    photos = [new_photo(kilobytes) for _ in range(count * len(urls) if kilobytes else 0)]
    own = gaps(urls, lambda: own_queue(urls, photos, count))
    ours = gaps(urls, lambda: through(gateway, urls, photos, count))
    print(
        f"{f'{kilobytes} kB upload' if kilobytes else 'no upload':>16}: "
        f"own queue {typical(own):.1f} ms, gateway {typical(ours):.1f} ms "
        f"({typical(ours) - typical(own):+.1f}); "
        f"90th percentile {own[len(own) * 9 // 10]} and {ours[len(ours) * 9 // 10]} ms"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("urls", nargs="+")
    parser.add_argument("--prompts", type=int, default=60, help="for each server and case")
    parser.add_argument("--kilobytes", type=int, nargs="+", default=[0, 100, 2000])
    parser.add_argument("--jobs", action="store_true", help="run each request as a durable job")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        routes = []
        for name, (graph, inputs) in GRAPHS.items():
            (Path(folder) / f"{name}.json").write_text(json.dumps(graph))
            workflow = {"file": f"{name}.json", "inputs": inputs}
            routes.append({"path": f"/{name}", "upstream": "comfy", "workflow": workflow})
        upstreams = {"comfy": {"kind": "comfyui", "workers": options.urls}}
        config = {"upstreams": upstreams, "routes": routes} | ({"jobs": {}} if options.jobs else {})
        with Gateway(config, folder) as gateway:
            for kilobytes in options.kilobytes:
                compare(gateway, options.urls, kilobytes, options.prompts)


if __name__ == "__main__":
    main()
