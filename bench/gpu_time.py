"""Jobs finished on the same simulated GPUs, behind hairproxy and behind HAProxy.

All times are a tenth of life's. A run fails if a GPU ever computes two jobs at once, or if an
answer is wrong.
"""

import asyncio
import contextlib
import itertools
import random
import time
from typing import NamedTuple

import aiohttp

from bench.gpus import Gpu
from bench.rig import report
from tests.support.processes import Gateway, Process, free_port, until
from tests.support.servers import Redis, program

SECONDS, WARM_UP_SECONDS = 10, 2


class Setup(NamedTuple):
    gpus: int
    clients: int
    job_seconds: float
    upload_bytes: int
    image_bytes: int
    # Model n is asked for in proportion to 1 / n ** skew.
    models: int = 1
    skew: float = 1
    load_seconds: float = 0
    mbit: int = 0
    instances: int = 1


# In life: a 1 s job and a 4 s load.
MODELS = Setup(4, 32, 0.1, 200, 20_000, models=8, load_seconds=0.4)
# In life: a 1.5 s job, a 3 MB photo and a 3 MB picture, over 30 Mbit/s each way.
FAR = Setup(2, 8, 0.15, 3_000_000, 3_000_000, mbit=300)
OTHERS = {
    "2 GPUs, 4 models": MODELS._replace(gpus=2, clients=16, models=4),
    "8 GPUs, 16 models": MODELS._replace(gpus=8, clients=64, models=16),
    "8 models, equally popular": MODELS._replace(skew=0),
    "8 models, only 8 clients": MODELS._replace(clients=8),
    "8 models, two instances": MODELS._replace(instances=2),
    "far, 4 GPUs, 1 MB at 10 Mbit/s": Setup(4, 12, 0.15, 1_000_000, 1_000_000, mbit=100),
    "far, 15 Mbit/s": FAR._replace(mbit=150),
    "far, 100 Mbit/s": FAR._replace(mbit=1000),
    "far, two instances": FAR._replace(instances=2),
    "far, 4 models": FAR._replace(clients=16, models=4, load_seconds=0.6),
    "one model, a fast line": Setup(4, 32, 0.1, 500_000, 500_000),
}


def hairproxy(stack, folder, setup, workers, plain=False):
    dispatch = {"per_worker_concurrency": 1, "overlap_transfers": not plain}
    route = {"path": "/render", "upstream": "gpu", "offload": "suffix"}
    config = {
        "upstreams": {"gpu": {"workers": workers, "dispatch": dispatch}},
        "routes": [route if plain else {**route, "model_from": "model"}],
    }
    if setup.instances > 1:
        config["redis"] = (redis := stack.enter_context(Redis(folder))).url
    urls = [stack.enter_context(Gateway(config, folder)).url for _ in range(setup.instances)]
    if setup.instances > 1:
        until(lambda: not redis.ask("KEYS", "*settling"))
    return urls


def haproxy(balance):
    def start(stack, folder, setup, workers):
        lines = ["global", "nbthread 1", "defaults", "mode http", "timeout connect 5s"]
        lines += [f"timeout {what} 60s" for what in ("client", "server", "queue")]
        lines += ["listen gpu", f"bind 127.0.0.1:{(port := free_port())}", f"balance {balance}"]
        lines += [f"server s{n} {url[7:]} maxconn 1" for n, url in enumerate(workers)]
        (folder / "gpu.cfg").write_text("\n".join(lines) + "\n")
        command = [program("haproxy"), "-db", "-f", "gpu.cfg"]
        return [stack.enter_context(Process(command, folder, port)).url]

    return start


CONTENDERS = {
    "hairproxy": hairproxy,
    "with both off": lambda *given: hairproxy(*given, plain=True),
    "HAProxy": haproxy("leastconn"),
    # Clients repeat the model's name in a header for it. Consistent hashing did worse.
    "HAProxy by model": haproxy("hdr(x-model)"),
}


async def race(folder, setup, start, seed):
    """Return the jobs a second, and the longest time that one took."""
    gpus = [Gpu(setup) for _ in range(setup.gpus)]
    servers = [await asyncio.start_server(gpu.serve, "127.0.0.1", 0) for gpu in gpus]
    workers = [f"http://127.0.0.1:{one.sockets[0].getsockname()[1]}" for one in servers]
    odds = [1 / (n + 1) ** setup.skew for n in range(setup.models)]
    names = [f"model-{n}" for n in range(setup.models)]
    models = itertools.cycle(random.Random(seed).choices(names, odds, k=9999))
    photo, ended = b"A" * setup.upload_bytes, []

    async def client(session, number, url):
        while True:
            model, began = next(models), time.monotonic()
            headers = {"X-Model": model, "X-Forwarded-For": f"192.0.2.{number + 1}"}
            headers["Content-Type"] = "application/json"
            body = b'{"model": "%b", "photo": "%b"}' % (model.encode(), photo)
            async with session.post(f"{url}/render", data=body, headers=headers) as reply:
                text = await reply.read()
                assert reply.status == 200 and b'"image_' in text[:40], text[:200]
            ended.append((time.monotonic(), time.monotonic() - began))

    with contextlib.ExitStack() as stack:
        urls = itertools.cycle(start(stack, folder, setup, workers))
        async with aiohttp.ClientSession() as session:
            tasks = [
                asyncio.create_task(client(session, n, next(urls))) for n in range(setup.clients)
            ]
            counted_from = time.monotonic() + WARM_UP_SECONDS
            limit = WARM_UP_SECONDS + SECONDS
            failed, _ = await asyncio.wait(tasks, timeout=limit, return_when="FIRST_EXCEPTION")
            for task in tasks:
                task.cancel()
            for task in failed:
                task.result()
    await asyncio.sleep(0.05)  # The workers see their connections close.
    assert max(gpu.peak for gpu in gpus) == 1, "a GPU computed two jobs at once"
    times = [took for at, took in ended if at > counted_from]
    return len(times) / SECONDS, max(times)


def compare(rig, title, setup, names, rounds):
    results = {name: [] for name in names if setup.models > 1 or name != "HAProxy by model"}
    for seed, name in itertools.product(range(1, rounds + 1), results):
        # A folder each, or a gateway would inherit the slots of the one that was killed before it.
        (folder := rig.folder / f"gpu-{free_port()}").mkdir()
        results[name].append(asyncio.run(race(folder, setup, CONTENDERS[name], seed)))
    report(f"{title}: longest", {k: [one[1] for one in v] for k, v in results.items()}, "s")
    return report(title, {k: [one[0] for one in v] for k, v in results.items()}, "jobs/s")


def models(rig):
    return compare(rig, "models", MODELS, CONTENDERS, rig.rounds)


def far(rig):
    return compare(rig, "far", FAR, CONTENDERS, rig.rounds)


def other_pools(rig):
    for title, setup in OTHERS.items():
        compare(rig, title, setup, ["hairproxy", "HAProxy", "HAProxy by model"], 1)


WORKLOADS = (models, far, other_pools)
