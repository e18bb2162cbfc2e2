"""`hairproxy check`."""

import argparse
import contextlib
from itertools import islice

from hairproxy.auth.keys import fetch_key_set
from hairproxy.comfyui import inventory
from hairproxy.config import checks
from hairproxy.config.describe import describe_routes, describe_upstreams
from hairproxy.config.schema import Config
from hairproxy.config.values import BaseUrl, ConfigError, Url
from hairproxy.drivers.access import Access
from hairproxy.drivers.probe import probe
from hairproxy.gateway import backends
from hairproxy.gateway.plan import Plan, prepare
from hairproxy.http.agent import Agent
from hairproxy.http.client import touch
from hairproxy.http.failures import CallFailed
from hairproxy.images.names import new_name
from hairproxy.routing import route_name
from hairproxy.runtime import Reactor, gather, run_alone
from hairproxy.scheduling.monitor import CONNECT_CHECK
from hairproxy.storage.store import Store

Verdict = tuple[bool, str]
SAMPLE = b"hairproxy check"
# A bucket lists its local folder first, and may itself hold millions.
LISTED_ENTRIES = 5000


def check(options: argparse.Namespace) -> bool:
    plan = prepare(options.config)
    config = plan.config
    for endpoint, _ in plan.public:
        print(f"listen {endpoint.description}")
    print(*describe_upstreams(config), *describe_routes(config), sep="\n")
    warnings = list(checks.warnings(config))
    for path, workflow in plan.workflows.items():
        print(f"workflow {path} takes" + (":" if workflow.fields else " no fields"))
        for field in workflow.describe():
            print(f"  {field}")
        warnings += [f"workflow {path}: {warning}" for warning in workflow.warnings()]
    for warning in warnings:
        print(f"warning: {warning}")
    verdicts: list[Verdict] = []
    if options.probe:
        verdicts = run_alone(lambda reactor: _try_servers(reactor, plan))
        if config.stores_images:
            verdicts.append(_try_store("the image store", backends.image_store(config), config))
        if config.jobs:
            verdicts.append(_try_store("the job store", backends.job_store(config), config))
    for passed, text in verdicts:
        print("ok   " if passed else "FAULT", text)
    faults = sum(not passed for passed, _ in verdicts)
    print(
        f"{options.config}: " + (f"valid, but {faults} of the probes failed" if faults else "valid")
    )
    return not faults


async def _try_servers(reactor: Reactor, plan: Plan) -> list[Verdict]:
    config = plan.config

    async def try_worker(name: str, number: int) -> list[Verdict]:
        upstream = config.upstreams[name]
        url = upstream.urls[number - 1]
        access = Access(reactor, upstream, plan.trusts.get(upstream.tls), {})
        problem = (await probe(access, upstream.workers[number - 1])).problem
        found = [(not problem, problem or "answers")]
        if not problem:
            found += await _try_workflows(plan, name, access, url)
        return [(ok, f"worker {number} {text} ({url}, upstream {name})") for ok, text in found]

    async def try_key_set() -> Verdict:
        assert config.jwt is not None
        try:
            keys = await fetch_key_set(reactor, config.jwt, plan.key_set_trust)
        except ConfigError as error:
            return False, str(error)
        return True, f"the key set answers; signing keys: {len(keys)}"

    async def try_redis() -> Verdict:
        from hairproxy.fleet.link import RedisLink

        link = RedisLink(reactor, config)
        trouble = await link.examine()
        link.stop()
        return not trouble, f"{link} " + (f"fails: {trouble}" if trouble else "answers")

    async def try_collector(url: Url) -> Verdict:
        try:
            await touch(Agent(reactor), url, CONNECT_CHECK.timeout_seconds)
        except CallFailed as failure:
            return False, f"the trace collector ({url}) does not answer: {failure}"
        return True, f"the trace collector ({url}) takes connections"

    workers = [
        try_worker(name, number)
        for name, upstream in config.upstreams.items()
        for number in range(1, len(upstream.workers) + 1)
    ]
    tries = []
    if config.jwt and config.jwt.jwks_url:
        tries.append(try_key_set())
    if config.redis:
        tries.append(try_redis())
    if config.tracing:
        tries.append(try_collector(config.tracing.otlp_endpoint))
    found = await gather(*workers, gather(*tries))
    return [verdict for verdicts in found for verdict in verdicts]


async def _try_workflows(plan: Plan, upstream: str, access: Access, url: BaseUrl) -> list[Verdict]:
    paths = [
        route_name(one) for one in plan.config.routes if one.workflow and one.upstream == upstream
    ]
    try:
        types = await inventory.node_types(access, url, [plan.workflows[path] for path in paths])
    except CallFailed as failure:
        return [(False, f"does not list its nodes: {failure}")]
    verdicts = []
    for path in paths:
        obstacles = inventory.obstacles(plan.workflows[path], types)
        faults = [(False, f"cannot run {path}: it {one}") for one in obstacles]
        verdicts += faults or [(True, f"has all that {path} needs")]
    return verdicts


def _try_store(what: str, store: Store, config: Config) -> Verdict:
    name, step = new_name(b""), "written"
    try:
        store.prepare()
        free = store.free_bytes()
        store.write(name, [SAMPLE], last=True)
        try:
            step = "read"
            _read_back(store, name)
            step = "listed"
            list(islice(store.entries(), LISTED_ENTRIES))
            step = "cleaned up"
        finally:
            store.remove(name)
    except OSError as error:
        return False, f"{what} ({store}) cannot be {step}: {error}"
    if free < config.images.min_free_bytes:
        return False, f"{what} ({store}) has {free} bytes free, below images.min_free_bytes"
    return True, f"{what} ({store}) takes files"


def _read_back(store: Store, name: str) -> None:
    stored = store.open(name)
    if stored is None:
        raise OSError("a file that was just written is not there")
    with contextlib.closing(stored):
        stored.read(0, len(SAMPLE))
