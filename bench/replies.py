"""The cost of each kind of reply, at the usual size and at ten times that."""

import base64
import gzip
import json
import subprocess
import sys
import threading
import time
from functools import partial

from websockets.sync.client import connect
from websockets.sync.server import serve

from bench.beside_peers import USUAL_BYTES
from bench.rig import ALONE, PEERS, report
from bench.worker import CannedWorker, images_reply
from tests.support.case import GROW
from tests.support.keys import Authority
from tests.support.processes import free_port
from tests.support.servers import S3
from tests.support.workers import b64, envelope, picture

JSON = b"Content-Type: application/json"


def rate(rig, image, body, headers=JSON, **config):
    rig.worker.load(body, headers=headers)
    with rig.hairproxy({**rig.pool_config(), **config}) as gateway:
        rig.checked_urls(gateway.url, image)
        return rig.uploads(gateway.url).rate


def encodings(rig):
    for size in (USUAL_BYTES, USUAL_BYTES * 10):
        plain = images_reply(image := picture(size))
        wrapped = json.dumps(envelope({"x_base64": base64.encodebytes(image).decode()})).encode()
        bodies = {
            "plain": (plain,),
            "escaped": (plain.replace(b"/", b"\\/"),),
            "wrapped": (wrapped,),
            "gzip": (gzip.compress(plain, 1), JSON + b"\r\nContent-Encoding: gzip"),
        }
        measures = {name: partial(rate, rig, image, *body) for name, body in bodies.items()}
        report(f"encodings, {size / 1e6:g} MB", rig.interleave(measures), "req/s")


def small_values(rig):
    image, measures = picture(), {}
    for count in (100_000, 1_000_000):
        points = [{"id": n, "name": f"point {n}", "at": [n / 7, n / 3]} for n in range(count // 4)]
        body = json.dumps(envelope({"points": points, "x_base64": b64(image)})).encode()
        measures[f"{count:,}:"] = partial(rate, rig, image, body)
    report("small JSON values in a reply", rig.interleave(measures), "req/s")


def presets(rig):
    for size in (USUAL_BYTES, USUAL_BYTES * 10):
        text = b64(image := picture(size))
        bodies = {
            "suffix": envelope({"x_base64": text}),
            "openai": {"data": [{"b64_json": text}]},
            "a1111": {"images": [text]},
            "cog": {"output": [f"data:image/png;base64,{text}"]},
            "runpod": {"output": {"images": [{"data": text, "type": "base64"}]}},
            "gemini": {"candidates": [{"content": {"parts": [{"inlineData": {"data": text}}]}}]},
        }
        measures = {
            name: partial(
                rate,
                rig,
                image,
                json.dumps(body).encode(),
                routes=[{"path": GROW, "offload": name}],
            )
            for name, body in bodies.items()
        }
        report(f"presets, {size / 1e6:g} MB", rig.interleave(measures), "req/s")


def alone(rig, s3, image):
    """Uploads a second from the gateway's core, as many at once as the gateway has requests."""
    settings = s3.settings
    keys = {"access_key_id": settings["access_key"], "secret_access_key": settings["secret_key"]}
    options = {"endpoint": s3.url, "client_options": {"allow_http": True}, **keys}
    command = [*ALONE, sys.executable, PEERS / "obstore_alone.py", settings["bucket"]]
    command += [json.dumps(options), str(len(image)), str(rig.seconds)]
    return float(subprocess.run(command, capture_output=True, check=True).stdout)


def stores(rig):
    with S3(rig.folder) as s3:
        for size in (USUAL_BYTES, USUAL_BYTES * 10):
            image = picture(size)
            settings = {"folder": {}, "signed": {"signing_key": "key"}, "S3": {"s3": s3.settings}}
            measures = {
                name: partial(rate, rig, image, images_reply(image), images=one)
                for name, one in settings.items()
            }
            measures = {
                "S3": measures.pop("S3"),
                "its client alone": partial(alone, rig, s3, image),
                **measures,
            }
            report(f"stores, {size / 1e6:g} MB", rig.interleave(measures), "req/s")


def memory(rig):
    def peak(count):
        rig.worker.load(images_reply(picture(USUAL_BYTES), count))
        with rig.hairproxy(rig.pool_config()) as gateway:
            rig.uploads(gateway.url)
            return gateway.peak_megabytes()

    report("peak memory", rig.interleave({f"{n} images:": partial(peak, n) for n in (8, 80)}), "MB")


def https(rig):
    ca = Authority(rig.folder)
    worker, trust = CannedWorker(ca.server_context()), {"ca_file": ca.file}

    def secure(config, load):
        port = free_port()
        with rig.hairproxy({**config, "listen": ca.endpoint(port)}, port=port):
            return load(f"https://127.0.0.1:{port}").rate

    def clear(config, load):
        with rig.hairproxy(config) as gateway:
            return load(gateway.url).rate

    def both(title, plain, changes, load):
        measures = {
            "HTTP": partial(clear, plain, load),
            "HTTPS": partial(secure, plain | changes, load),
        }
        report(f"HTTPS on both sides, {title}", rig.interleave(measures), "req/s")

    for size in (USUAL_BYTES, USUAL_BYTES * 10):
        for one in (worker, rig.worker):
            one.load(images_reply(picture(size)))
        both(
            f"{size / 1e6:g} MB",
            rig.pool_config(),
            {"workers": [worker.url], "tls": trust},
            rig.uploads,
        )
    with rig.small_service(ca.issue("service")) as service:
        upstream = {"workers": [f"https://127.0.0.1:{service.port}"], "tls": trust}
        both("small", rig.edge_config(), {"upstreams": {"small": upstream}}, rig.small)


def streams(rig):
    config = {"upstreams": {"default": rig.worker.url}, "routes": [{"prefix": "/"}]}

    def relayed(megabytes):
        rig.worker.load(bytes(megabytes * 1_000_000), headers=b"Content-Type: video/mp4")
        with rig.hairproxy(config) as gateway:
            return rig.wrk(gateway.url, 2).rate * megabytes

    def events(count):
        head = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n"
        head += b"Transfer-Encoding: chunked\r\n\r\n"
        rig.worker.writes = [head, *[b"64\r\ndata: %b\n\n\r\n" % (b"x" * 92)] * count, b"0\r\n\r\n"]
        with rig.hairproxy(config) as gateway:
            return rig.wrk(gateway.url, 4).rate * count

    report("streams", rig.interleave({f"{n} MB:": partial(relayed, n) for n in (5, 50)}), "MB/s")
    report(
        "events a stream",
        rig.interleave({f"{n:,}:": partial(events, n) for n in (200, 2000)}),
        "events/s",
    )


def websockets(rig):
    def echo(peer):
        for message in peer:
            peer.send(message)

    def round_trips(port, size):
        with connect(f"ws://127.0.0.1:{port}", compression=None, proxy=None) as peer:
            count, ends = 0, time.perf_counter() + rig.seconds
            while time.perf_counter() < ends:
                peer.send(bytes(size))
                count += len(peer.recv()) == size
        return count / rig.seconds

    with serve(echo, "127.0.0.1", port := free_port()) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        config = {"upstreams": {"default": f"http://127.0.0.1:{port}"}, "routes": [{"prefix": "/"}]}
        with rig.hairproxy(config) as gateway:
            for size in (100, 100_000):
                ports = {"tunnelled": gateway.port, "direct": port}
                measures = {name: partial(round_trips, one, size) for name, one in ports.items()}
                report(f"WebSocket echo, {size:,} bytes", rig.interleave(measures), "round trips/s")


WORKLOADS = [encodings, small_values, presets, stores, memory, https, streams, websockets]
