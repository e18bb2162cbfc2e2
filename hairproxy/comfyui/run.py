"""One request on one ComfyUI server: submit its prompt or pick it up, follow it, fetch its files.

The slot ends with the execution. An answer that is given up sooner leaves the slot held until the
worker has stopped.
"""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

from twisted.internet.defer import CancelledError, Deferred

from hairproxy.cancellation import Reason
from hairproxy.comfyui import outputs, verdicts
from hairproxy.comfyui.bundle import Manifest, read_manifest
from hairproxy.comfyui.following import Following, Step
from hairproxy.comfyui.lookahead import upload_ahead
from hairproxy.comfyui.news import News
from hairproxy.comfyui.staging import output_mark, with_own_outputs
from hairproxy.comfyui.workerapi import BadAnswer, Json, Queued, WorkerApi
from hairproxy.comfyui.workerlink import WorkerLink
from hairproxy.comfyui.workersocket import WorkerSocket
from hairproxy.config.schema import Config
from hairproxy.drivers.run import Rejected, RunFailed, RunListener, Trouble
from hairproxy.drivers.workercall import as_run_failure
from hairproxy.errors import Cause, GatewayError
from hairproxy.exchange import Answer, Exchange, Reply
from hairproxy.feed import Feed
from hairproxy.http.failures import CallFailed, NoDescriptors, NotConnected, Stale
from hairproxy.images.store import Batch, ImageStore
from hairproxy.runtime import Deadline, spawn
from hairproxy.spool import Spool
from hairproxy.streams import SMALL_CHUNK_BYTES, TooLong, Whole

# A worker that takes longer to obey an interrupt is shown as stuck.
STOPPING_SECONDS = 2
# Whoever has the job next picks its prompt up.
LEFT_RUNNING = (Reason.STOPPING, Reason.JOB_TAKEN_OVER)
# A proxy says these without knowing whether the worker got the prompt.
PROXY_FAILURES = (502, 504)


class Services(NamedTuple):
    config: Callable[[], Config]
    feed: Feed
    images: ImageStore
    replies: Spool


class Run:
    _manifest: Manifest
    _news: News
    _prompt: Following | None = None
    _work: Deferred[Answer] | None = None
    _freed = False

    def __init__(
        self,
        services: Services,
        api: WorkerApi,
        link: WorkerLink,
        exchange: Exchange,
        prompt_id: str,
        listener: RunListener,
    ) -> None:
        self._services = services
        self._api = api
        self._link = link
        self._exchange = exchange
        self._id = prompt_id
        self._listener = listener
        self._dispatch = api.access.settings.dispatch
        self._deadline = Deadline(api.clock, self._halt)
        self._node_errors: Json = {}
        self._held = contextlib.ExitStack()

    async def answer(self, may_be_there: bool) -> Answer:
        """`may_be_there` says that the worker may have the prompt from an earlier run."""
        cancellation = self._exchange.cancellation
        cancellation.listen(self._cancelled)
        self._deadline.after(self._dispatch.request_timeout_seconds)
        try:
            self._work = Deferred.fromCoroutine(self._serve(may_be_there))
            return await self._work
        except Exception as error:
            raise self._give_up(error) from None
        finally:
            self._work = None
            self._held.close()
            self._deadline.close()
            cancellation.ignore(self._cancelled)

    async def _serve(self, may_be_there: bool) -> Answer:
        exchange = self._exchange
        exchange.cancellation.check()
        if exchange.request.kind != "comfyui" or exchange.upload is None:
            raise Rejected(Cause.CONFLICT, "the request was made for another kind of worker")
        self._manifest, _ = await read_manifest(exchange.upload)
        self._news = News(self._manifest, self._id, self._listener, self._services.feed)
        await self._link.socket.settle()
        entry = await self._pick_up(may_be_there) or await self._execute()
        try:
            return await self._conclude(entry)
        except (RunFailed, BadAnswer):
            await self._forget()
            raise

    # Getting it to run.

    async def _pick_up(self, may_be_there: bool) -> Json | None:
        """Its entry in the history, or None if it has to be submitted. Raise if it cannot be."""
        socket = self._link.socket
        if socket.queue_length == 0 and not may_be_there:
            return None  # The usual case costs no call.
        queue = await self._api.queue()
        if self._id in queue:
            self._link.uploads.adopt(queue[self._id].graph, self._manifest)
            client_id = str(queue[self._id].extra_data.get("client_id"))
            if client_id != socket.client_id and client_id.isalnum():
                socket = WorkerSocket(self._api, client_id)
            self._prompt = prompt = Following(self._api, socket, self._id, self._news)
            if socket is not self._link.socket:
                socket.retire()
            prompt.picked_up()
            return await self._follow(prompt)
        if may_be_there and (entry := await self._api.history(self._id)):
            self._link.uploads.adopt(Queued.of(entry.get("prompt")).graph, self._manifest)
            self._news.started()
            return entry
        if queue.keys() - socket.followers.keys():
            raise RunFailed(Trouble.BUSY, "has someone else's prompt")
        return None

    async def _execute(self) -> Json:
        manifest = self._manifest
        await self._link.counts.check(self._api, manifest)
        prompt, answer = await self._submit(await self._staged())
        if verdicts.faults_an_upload(answer, manifest):
            # The worker's folder may have been emptied. What it took of the prompt must not run.
            await self._withdraw(prompt)
            self._link.uploads.forget()
            prompt, answer = await self._submit(await self._staged())
        # ComfyUI runs the outputs that are valid. A saved workflow gives all of them, or none.
        if "error" in answer or (manifest.secret and answer.get("node_errors")):
            self._note(verdicts.refusal_for_log(answer))
            raise verdicts.refusal(answer, manifest)
        self._node_errors = verdicts.node_errors(answer)
        prompt.taken()
        self._news.taken(self._node_errors)
        return await self._follow(prompt)

    async def _staged(self) -> Json:
        bundle, caller = self._exchange.upload, self._exchange.request.caller
        assert bundle is not None
        names = await self._link.uploads.put(caller, bundle, self._manifest, self._held)
        graph = with_own_outputs(self._manifest.graph, self._id)
        for (node_id, key), name in names.items():
            graph[node_id]["inputs"][key] = name
        return graph

    async def _submit(self, graph: Json, last_try: bool = False) -> tuple[Following, Json]:
        self._exchange.cancellation.check()
        socket = self._link.socket
        ours = {"prompt": graph, "prompt_id": self._id, "client_id": socket.client_id}
        self._prompt = prompt = Following(self._api, socket, self._id, self._news)
        self._listener.uploaded(0, 0)
        try:
            answer = await self._api.submit(self._manifest.extra | ours)
        except CallFailed as failure:
            refused = isinstance(failure, BadAnswer) and failure.status not in PROXY_FAILURES
            if refused or isinstance(failure, NotConnected):
                prompt.close()
                raise
            await prompt.over()
            if prompt.step is not Step.NEVER_ARRIVED:
                return prompt, {}
            if last_try or not isinstance(failure, Stale):
                raise
            return await self._submit(graph, last_try=True)
        if "error" in answer:
            prompt.close()
        return prompt, answer

    async def _withdraw(self, prompt: Following) -> None:
        if prompt.on_worker:
            prompt.stop()
            await prompt.over()
            self._news = News(self._manifest, self._id, self._listener, self._services.feed)

    async def _follow(self, prompt: Following) -> Json:
        spawn(upload_ahead(self._link.uploads, prompt, self._listener))
        await prompt.over()
        if prompt.step is not Step.ENDED:
            raise RunFailed(Trouble.FAILED, prompt.loss)
        self._listener.computed()
        if (heard := prompt.heard_outputs) is not None:
            self._free_if_safe(heard)
        if (entry := prompt.entry or await self._api.history(self._id)) is None:
            raise RunFailed(Trouble.FAILED, "has no history of the prompt that it ran")
        return entry

    # What came of it.

    def _free_if_safe(self, given: Json) -> bool:
        """A node that chooses its own names may use them again for the next prompt."""
        if safe := outputs.are_safe(given, output_mark(self._id)):
            self._free(True)
        return safe

    async def _conclude(self, entry: Json) -> Answer:
        services, manifest = self._services, self._manifest
        if failure := verdicts.failure(entry, manifest):
            if isinstance(failure, Rejected):
                self._note(verdicts.failure_for_log(entry))
            raise failure
        given = outputs.in_order(entry, manifest)
        safe = self._free_if_safe(given)
        self._news.reached(1)
        self._exchange.cancellation.check()
        self._deadline.after(self._dispatch.request_timeout_seconds)
        batch, limit = Batch(services.images), services.config().limits.reply_inflated_bytes
        try:
            names = await outputs.Copier(self._api, batch, manifest.secret, limit).copy_all(given)
            if not safe and await self._api.history(self._id) is None:
                raise RunFailed(Trouble.FAILED, "has restarted, so its files may be another's")
            self._free(True)
            self._exchange.record.images, self._exchange.record.worker_status = len(names), 200
            return Answer(await self._reply(outputs.Result(given, names)), batch)
        except BaseException:
            batch.discard()
            raise

    async def _reply(self, result: outputs.Result) -> Reply:
        reply, value = Reply.json(None), result.value
        if self._node_errors:
            value = value | {"node_errors": self._node_errors}
        if self._exchange.numeric_errors:
            request_id, reply.code = self._exchange.request.id, 0
            value = {"code": 0, "message": "ok", "request_id": request_id, "data": value}
        text, reply.links = result.encode(value)
        small = len(text) <= SMALL_CHUNK_BYTES
        reply.body = text if small else await self._services.replies.collect(Whole(text))
        return reply

    def _note(self, text: str) -> None:
        self._exchange.record.detail = f"{self._api.url}: {text}"

    async def _forget(self) -> None:
        """Or a job that comes back to this worker would pick up its own failure."""
        if self._exchange.job_id is not None:
            with contextlib.suppress(CallFailed):
                await self._api.forget(self._id)

    # Ending early.

    def _cancelled(self) -> None:
        left = self._exchange.cancellation.reason is Reason.CLIENT_LEFT
        running = self._prompt is not None and self._prompt.on_worker
        if not (left and running and self._dispatch.on_disconnect == "finish"):
            # Not at once: a coroutine cannot be cancelled by what it has called itself.
            self._api.clock.callLater(0, self._halt)

    def _halt(self) -> None:
        if self._work is not None:
            self._work.cancel()

    def _give_up(self, error: Exception) -> Exception:
        """See to the slot, and return the error as the run's caller knows it."""
        error, prompt = self._translated(error), self._prompt
        if isinstance(error, RunFailed):
            self._listener.failed(error)
        if prompt is not None and self._exchange.cancellation.reason in LEFT_RUNNING:
            self._link.uploads.hand_over()
            prompt.close()
        if prompt is not None and prompt.on_worker:
            spawn(self._stop(prompt))
        else:
            self._free(False if isinstance(error, Rejected) else None)
        return error

    def _translated(self, error: Exception) -> Exception:
        if isinstance(error, CancelledError):
            if (reason := self._exchange.cancellation.reason) is not None:
                return reason.error()
            seconds = self._dispatch.request_timeout_seconds
            return RunFailed(Trouble.TIMED_OUT, f"no result within {seconds:g} s")
        if isinstance(error, NoDescriptors):
            return GatewayError(Cause.OVERLOADED, str(error))
        if isinstance(error, TooLong):
            return Rejected(Cause.PROMPT_FAILED, f"the outputs are too large: {error}")
        if isinstance(error, BadAnswer) and error.status in self._dispatch.busy_statuses:
            return RunFailed(Trouble.BUSY, str(error))
        if isinstance(error, NotConnected) and self._prompt and self._prompt.step is Step.ENDED:
            return RunFailed(Trouble.FAILED, str(error))
        return as_run_failure(error) if isinstance(error, CallFailed) else error

    async def _stop(self, prompt: Following) -> None:
        why = "it has not obeyed an interrupt"
        overdue = Deadline(self._api.clock, lambda: self._listener.stuck(why, prompt.close))
        overdue.after(STOPPING_SECONDS)
        prompt.stop()
        await prompt.over()
        overdue.close()
        if prompt.step is Step.ENDED and self._exchange.cancellation.reason is None:
            await self._forget()
        self._free(None)

    def _free(self, success: bool | None) -> None:
        if not self._freed:
            self._freed = True
            self._listener.free(success)
