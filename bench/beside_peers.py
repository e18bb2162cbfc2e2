"""hairproxy and its peers on the same work. Ratios are hairproxy's figure over the peer's."""

import socket
import statistics
import time
from functools import partial

from bench.rig import report
from bench.worker import images_reply
from tests.support.case import GROW, post_head, read_reply
from tests.support.keys import Authority
from tests.support.workers import picture

OFFLOADERS = ("hairproxy", "aiohttp", "nginx", "fastapi")
EVERYONE = (*OFFLOADERS, "haproxy")
USUAL_BYTES = 1_500_000
FETCH_EACH_IMAGE = """
local post, wanted = nil, {}
function request()
  post = post or wrk.format()
  local path = table.remove(wanted)
  return path and "GET " .. path .. " HTTP/1.1\\r\\nHost: h\\r\\n\\r\\n" or post
end
function response(status, headers, body)
  if #body < 100000 then
    for path in body:gsub("\\\\/", "/"):gmatch('https://x([^"]+)') do table.insert(wanted, path) end
  end
end
"""


def compare(rig, title, unit, names, measure):
    return report(title, rig.interleave({name: partial(measure, name) for name in names}), unit)


def images(rig, title, count, size, names, tls=None):
    image = picture(size)
    rig.worker.load(images_reply(image, count))

    def measure(name):
        with rig.gateway(name, tls=tls) as gateway:
            url = gateway.url.replace("http", "https") if tls else gateway.url
            if name != "haproxy":
                rig.checked_urls(url, image)
            # Enough time for the slowest to finish many.
            seconds = rig.seconds * (4 if count * size > 15e6 else 1)
            return rig.uploads(url, seconds=seconds).rate

    return compare(rig, title, "req/s", names, measure)


def one_image(rig):
    return images(rig, "one-image", 1, USUAL_BYTES, EVERYONE)


def many_images(rig):
    return images(rig, "many-images", 8, USUAL_BYTES, EVERYONE)


def over_https(rig):
    """Clients come by HTTPS, and workers are reached without."""
    tls = Authority(rig.folder).issue("gateway")
    return images(rig, "over-https", 1, USUAL_BYTES, OFFLOADERS[:3], tls)


def small_images(rig):
    for count in (1, 8):
        images(rig, f"{count} × 0.2 MB", count, 200_000, OFFLOADERS[:3])


def large_images(rig):
    for count, size in ((1, 6_000_000), (1, 20_000_000), (8, 6_000_000)):
        images(rig, f"{count} × {size / 1e6:g} MB", count, size, OFFLOADERS[:3])


def round_trip(rig):
    """Each image is fetched once, as a phone does, which pays for a cold file."""
    rig.worker.load(images_reply(picture(USUAL_BYTES)))

    def measure(name):
        with rig.gateway(name) as gateway:
            return rig.wrk(gateway.url + GROW, 4, rig.post + FETCH_EACH_IMAGE).rate / 2

    return compare(rig, "round-trip", "pairs/s", OFFLOADERS, measure)


def handoff(rig):
    def measure(name):
        rig.worker.load(images_reply(picture(USUAL_BYTES)), job_seconds=0.05)
        with rig.gateway(name, slots=1) as gateway:
            rig.uploads(gateway.url)
            return statistics.median(rig.worker.gaps) * 1000

    compare(rig, "handoff", "ms idle", ("hairproxy", "haproxy", "fastapi"), measure)


def download(rig):
    rig.worker.load(images_reply(image := picture(USUAL_BYTES)))

    def measure(name):
        with rig.gateway(name) as gateway:
            return rig.wrk(rig.checked_urls(gateway.url, image)[0], 4).rate

    return compare(rig, "download", "req/s", OFFLOADERS, measure)


def small(rig):
    def measure(name):
        with rig.gateway(name, edge=True) as gateway:
            return rig.small(gateway.url).rate

    return compare(rig, "small", "req/s", EVERYONE, measure)


def newcomer(rig):
    """One request's wait behind another client's burst of 100, with jobs of 50 ms."""

    def send(port, address):
        client = socket.create_connection(("127.0.0.1", port), 60, (address, 0))
        client.sendall(post_head(1) + b"x")
        return client

    def measure(name):
        rig.worker.load(b"{}", job_seconds=0.05)
        with rig.gateway(name, slots=1) as gateway:
            burst = [send(gateway.port, "127.0.0.2") for _ in range(100)]
            time.sleep(0.12)
            began = time.perf_counter()
            with send(gateway.port, "127.0.0.3") as client:
                assert read_reply(client).status_code == 200
            waited = time.perf_counter() - began
        for client in burst:
            client.close()
        return waited * 1000

    compare(rig, "newcomer", "ms", ("hairproxy", "haproxy"), measure)


WORKLOADS = [
    one_image,
    many_images,
    over_https,
    small_images,
    large_images,
    round_trip,
    handoff,
    download,
    small,
    newcomer,
]
