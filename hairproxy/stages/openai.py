"""Answers /v1/models for a whole pool of OpenAI-style servers."""

import re
from collections.abc import Awaitable
from typing import Any
from urllib.parse import unquote

from hairproxy.errors import unknown_model
from hairproxy.exchange import Exchange, Handler, Reply
from hairproxy.scheduling.pool import Pool

FIRST_PROBE_SECONDS = 3
_MODELS = re.compile(rb"/v1/models(?:/(.*))?")


def list_models(pool: Pool, stripped: bytes, following: Handler) -> Handler:
    async def answer(exchange: Exchange, name: str) -> Reply:
        await pool.first_probes(FIRST_PROBE_SECONDS)
        if any(one.models is None for one in pool.online):
            return await following(exchange)  # Nothing is known that the worker would not say.
        exchange.record.upstream = pool.name
        models = _models(pool)
        if not name:
            return Reply.json({"object": "list", "data": [models[one] for one in sorted(models)]})
        if found := models.get(name) or models.get(f"{name}:latest"):
            return Reply.json(found)
        raise unknown_model(name)

    def stage(exchange: Exchange) -> Awaitable[Reply]:
        request = exchange.request
        if request.method in (b"GET", b"HEAD"):
            path = request.path
            if found := _MODELS.fullmatch(path[len(stripped) :]) or _MODELS.fullmatch(path):
                return answer(exchange, unquote(found[1] or b""))
        return following(exchange)

    return stage


def _models(pool: Pool) -> dict[str, dict[str, Any]]:
    """Those of the workers that are not down, each as its worker describes it."""
    models = {}
    for worker in pool.roster.hopeful:
        for name in worker.entry.models or worker.listed or ():
            plain = {"id": name, "object": "model", "created": 0, "owned_by": pool.name}
            models[name] = plain | (worker.listed or {}).get(name, {})
    return models
