"""What the gateway keeps about one ComfyUI server from prompt to prompt."""

import contextlib
import math
import os
from enum import IntEnum

from twisted.internet.defer import Deferred

from hairproxy.comfyui.counts import Counts
from hairproxy.comfyui.uploads import Uploads
from hairproxy.comfyui.workerapi import WorkerApi, as_object
from hairproxy.comfyui.workersocket import WorkerSocket
from hairproxy.http.failures import CallFailed, NotListening
from hairproxy.runtime import within

# An unfinished job's prompt is among a worker's latest, unless others have used the worker since.
LATEST_PROMPTS = 64
# Then so many jobs are asked about by id. Those that are known to have run are adopted first.
SINGLE_LOOKUPS = 32
SURVEY_SECONDS = 10
CLOSING_SECONDS = 3


class Found(IntEnum):
    """If several workers know a prompt, the highest counts."""

    NOTHING = 0
    FAILED = 1
    QUEUED = 2
    SUCCEEDED = 3


def _found_in(entry: object) -> Found:
    status = as_object(as_object(entry).get("status"))
    return Found.SUCCEEDED if status.get("status_str") == "success" else Found.FAILED


class WorkerLink:
    _surveyed_at = -math.inf
    _lookups_left = 0

    def __init__(self, api: WorkerApi) -> None:
        # The id is this process's own, or the instances of a fleet would take each other's news.
        self.socket = WorkerSocket(api, os.urandom(16).hex())
        self.uploads = Uploads(api)
        self.counts = Counts()
        self._survey: dict[str, Found] = {}

    async def empty_uploads(self) -> None:
        """For when the gateway is done with the worker."""
        with contextlib.suppress(TimeoutError):
            closing = Deferred.fromCoroutine(self.uploads.close())
            await within(self.socket.api.clock, CLOSING_SECONDS, closing)

    async def find(self, prompt_id: str, since: float) -> Found:
        """One survey serves all the jobs that were adopted before it."""
        api = self.socket.api
        try:
            if self._surveyed_at < since:
                self._surveyed_at = api.clock.seconds()
                self._survey, self._lookups_left = {}, 0
                await within(api.clock, SURVEY_SECONDS, Deferred.fromCoroutine(self._look(api)))
            if prompt_id not in self._survey and self._lookups_left:
                self._lookups_left -= 1
                if (entry := await api.history(prompt_id)) is not None:
                    return _found_in(entry)
        except NotListening:
            self._lookups_left = 0
        except (CallFailed, TimeoutError):
            # A worker that hangs must not hold up every batch of jobs.
            self._surveyed_at, self._lookups_left = api.clock.seconds() + SURVEY_SECONDS, 0
        return self._survey.get(prompt_id, Found.NOTHING)

    async def _look(self, api: WorkerApi) -> None:
        queued = self._survey = dict.fromkeys(await api.queue(), Found.QUEUED)
        ended = await api.latest_history(LATEST_PROMPTS)
        self._survey = {key: _found_in(entry) for key, entry in ended.items()} | queued
        self._lookups_left = SINGLE_LOOKUPS if len(ended) >= LATEST_PROMPTS else 0
