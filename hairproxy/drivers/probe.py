"""Asks an HTTP worker whether it is well."""

import json
from typing import Any

import msgspec

from hairproxy.config.schema import HealthCheck, WorkerEntry
from hairproxy.config.values import BaseUrl
from hairproxy.drivers.access import Access, join
from hairproxy.http.client import fetch, touch
from hairproxy.http.failures import CallFailed, NoDescriptors, NotListening, TimedOut
from hairproxy.scheduling.monitor import CONNECT_CHECK, Finding, Seen
from hairproxy.scheduling.worker import Listing

MODELS_PATH = "/v1/models"
REFUSED_CREDENTIALS = (401, 403)
_SEEN = {TimedOut: Seen.NOT_READY, NotListening: Seen.GONE, NoDescriptors: Seen.NOTHING}


async def probe(access: Access, entry: WorkerEntry) -> Finding:
    """Without a health check, only connect."""
    check, worker = access.settings.health_check, entry.url
    try:
        if check is None:
            await touch(access.agent, worker, CONNECT_CHECK.timeout_seconds)
            return Finding()
        status, body = await ask(access, worker, check.path, check.timeout_seconds)
        finding = _judge(access, check, status, body)
        if finding.problem or access.settings.kind != "openai":
            return finding
        if check.path != MODELS_PATH:
            status, body = await ask(access, worker, MODELS_PATH, check.timeout_seconds)
    except CallFailed as failure:
        return Finding(_SEEN.get(type(failure), Seen.FAULTY), f"does not answer: {failure}")
    listed = _listing(body) if status == 200 else None
    if listed is None and entry.models is None:
        return Finding(Seen.NOT_READY, f"answers {status} on {MODELS_PATH}, with no list of models")
    return Finding(listed=listed)


def _listing(body: bytes) -> Listing | None:
    try:
        # With no models, Ollama gives null.
        return {str(one["id"]): one for one in msgspec.json.decode(body)["data"] or ()}
    except (msgspec.DecodeError, KeyError, TypeError, RecursionError):
        return None


def _judge(access: Access, check: HealthCheck, status: int, body: bytes) -> Finding:
    if status in REFUSED_CREDENTIALS:
        return Finding(Seen.FAULTY, f"answers {status}: {_why_refused(access)}")
    if not 200 <= status < 300:
        return Finding(Seen.NOT_READY, f"answers {status} on {check.path}")
    if check.expect_json is not None and not _body_matches(body, check.expect_json):
        problem = f"answers {status} on {check.path}, but its body differs from expect_json"
        return Finding(Seen.NOT_READY, problem)
    return Finding()


async def ask(access: Access, worker: BaseUrl, path: str, timeout: float) -> tuple[int, bytes]:
    """GET a small document, with each password until one is taken."""
    for password in access.passwords(str(worker)):
        headers = access.credentials(str(worker), password)
        url = join(access.settings, str(worker), path.encode()).decode()
        status, body = await fetch(access.agent, url, timeout, headers)
        if status not in REFUSED_CREDENTIALS:
            access.accepted(str(worker), password)
            break
    return status, body


def _why_refused(access: Access) -> str:
    if access.sends_own_key:
        return "it does not take the credentials in `headers`"
    return "its password differs" if access.sends_credential else "it wants a password or a key"


def _body_matches(body: bytes, expected: dict[str, Any]) -> bool:
    try:
        return _contains(json.loads(body), expected)
    except (ValueError, RecursionError):
        return False


def _contains(found: Any, expected: Any) -> bool:
    """Objects may have further keys, and a list in `expected` offers alternatives."""
    if isinstance(expected, dict):
        return isinstance(found, dict) and all(
            key in found and _contains(found[key], value) for key, value in expected.items()
        )
    return bool(found == expected) or (isinstance(expected, list) and found in expected)
