"""Whose a prompt or an upload is. Every shelf and topic is named from here, and from no client."""

import hashlib
import json
from typing import NamedTuple

from hairproxy.jobs.record import Job


class Owner(NamedTuple):
    upstream: str
    caller: str

    def scope(self, kind: str, name: str | None = None) -> str:
        digest = hashlib.sha256(json.dumps([*self, name]).encode()).hexdigest()
        return f"comfyui-{kind}:{digest[:32]}"

    @property
    def topic(self) -> str:
        return self.scope("queue")

    def client_topic(self, client_id: str | None) -> str:
        return self.scope("client", client_id)

    def made(self, job: Job) -> bool:
        return self == (job.upstream, job.request.caller)
