"""The HTTP calls that one ComfyUI server takes. Whatever goes wrong with one is a CallFailed."""

import json
import os
from collections.abc import Sequence
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode

import msgspec
from twisted.internet.defer import Deferred
from twisted.python.failure import Failure

from hairproxy.comfyui.bundle import Joined
from hairproxy.drivers.access import Access
from hairproxy.drivers.probe import REFUSED_CREDENTIALS
from hairproxy.headers import Header
from hairproxy.http.body import Replayable, ReplyBody, UploadProducer
from hairproxy.http.call import Response
from hairproxy.http.failures import CallFailed, Stale, TimedOut
from hairproxy.streams import Stream, TooLong, as_stream, read_all

# ComfyUI can be slow to answer while it loads a model.
CALL_SECONDS = 30
SLOWEST_UPLOAD_BYTES_PER_SECOND = 100_000
DOCUMENT_BYTES = 32 << 20

Json = dict[str, Any]

_JSON = [(b"Content-Type", b"application/json")]
_FRESH = [(b"Connection", b"keep-alive")]


class BadAnswer(CallFailed):
    def __init__(self, status: int, path: str, fault: str = "") -> None:
        super().__init__(f"answered {status} on {path.partition('?')[0]}{fault}")
        self.status = status


class OutputFile(NamedTuple):
    filename: str
    subfolder: str
    type: str


class Queued(NamedTuple):
    graph: Json
    extra_data: Json

    @classmethod
    def of(cls, item: object) -> "Queued":
        """From the list that stands for a prompt in the queue and the history."""
        _, _, graph, extra_data, *_ = [*as_list(item), None, None, None, None]
        return cls(as_object(graph), as_object(extra_data))


class _Body:
    def __init__(self, *parts: bytes | Replayable) -> None:
        self._parts = parts
        self.length = sum(len(one) if isinstance(one, bytes) else one.length for one in parts)

    def open(self) -> Stream:
        return Joined([as_stream(p) if isinstance(p, bytes) else p.open() for p in self._parts])


def decode_object(text: bytes | str) -> Json | None:
    try:
        try:
            value = msgspec.json.decode(text)
        except msgspec.DecodeError:
            # Python writes NaN and lone surrogates, which JSON does not have.
            tidied = json.dumps(json.loads(text, parse_constant=lambda _: None), ensure_ascii=False)
            value = msgspec.json.decode(tidied.encode(errors="replace"))
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def as_object(value: object) -> Json:
    """Custom nodes may put anything anywhere."""
    return value if isinstance(value, dict) else {}


def as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


class WorkerApi:
    def __init__(self, access: Access, url: str) -> None:
        self.access = access
        self.url = url
        self.clock = access.agent.reactor

    async def submit(self, body: Json) -> Json:
        """The answer to a prompt, also if it is refused. It is never sent twice."""
        content = _Body(msgspec.json.encode(body))
        response = await self.request("/prompt", _JSON, content, repeatable=False)
        answer = await self._document("/prompt", response, (200, 400))
        if ("error" if response.code == 400 else "prompt_id") not in answer:
            raise BadAnswer(response.code, "/prompt", ", but not as ComfyUI does")
        return answer

    async def upload(self, path: str, content: Replayable | bytes) -> None:
        """Write the file that a graph calls `path`, which must need no quoting."""
        folder, _, name = path.rpartition("/")
        boundary = os.urandom(16).hex()
        field = f"--{boundary}\r\nContent-Disposition: form-data; name="
        head = (
            f'{field}"subfolder"\r\n\r\n{folder}\r\n'
            f'{field}"overwrite"\r\n\r\ntrue\r\n'
            f'{field}"image"; filename="{name}"\r\nContent-Type: application/octet-stream\r\n\r\n'
        )
        form = _Body(head.encode(), content, f"\r\n--{boundary}--\r\n".encode())
        kind = (b"Content-Type", b"multipart/form-data; boundary=" + boundary.encode())
        response = await self.request("/upload/image", [kind], form)
        await self._document("/upload/image", response)

    async def queue(self) -> dict[str, Queued]:
        """Each prompt that runs or waits, by its id."""
        queue = await self._get("/queue")
        items = as_list(queue.get("queue_running")) + as_list(queue.get("queue_pending"))
        return {str(item[1]): Queued.of(item) for item in items if len(as_list(item)) > 3}

    async def node_type(self, class_type: str) -> Json:
        return await self._get(f"/object_info/{quote(class_type, '')}")

    async def history(self, prompt_id: str) -> Json | None:
        entry = (await self._get(f"/history/{prompt_id}")).get(prompt_id)
        return None if entry is None else as_object(entry)

    async def latest_history(self, count: int) -> Json:
        return await self._get(f"/history?max_items={count}")

    async def forget(self, prompt_id: str) -> None:
        await self._post("/history", {"delete": [prompt_id]})

    async def stop(self, prompt_id: str) -> None:
        """In this order, a prompt that starts between the two calls is caught too."""
        await self._post("/queue", {"delete": [prompt_id]})
        await self._post("/interrupt", {"prompt_id": prompt_id})

    async def view(self, file: OutputFile) -> Stream:
        response = await self.request("/view?" + urlencode(file._asdict(), quote_via=quote))
        return self._body("/view", response)

    async def _get(self, path: str) -> Json:
        return await self._document(path, await self.request(path))

    async def _post(self, path: str, body: Json) -> None:
        response = await self.request(path, _JSON, _Body(msgspec.json.encode(body)))
        self._body(path, response).close()

    def _body(self, path: str, response: Response, expected: Sequence[int] = (200,)) -> ReplyBody:
        body = ReplyBody(self.clock, response, CALL_SECONDS)
        if response.code not in expected:
            body.close()
            raise BadAnswer(response.code, path)
        return body

    async def _document(
        self, path: str, response: Response, expected: Sequence[int] = (200,)
    ) -> Json:
        body = self._body(path, response, expected)
        body.finish_by = self.clock.seconds() + CALL_SECONDS
        try:
            document = decode_object(await read_all(body, DOCUMENT_BYTES))
        except TooLong:
            raise BadAnswer(response.code, path, ", at too great a length") from None
        if document is None:
            raise BadAnswer(response.code, path, ", but with no JSON object")
        return document

    async def request(
        self,
        path: str,
        headers: Sequence[Header] = (),
        body: Replayable | None = None,
        repeatable: bool = True,
    ) -> Response:
        """Get the head of a reply, past passwords that are refused. With a body it is a POST."""
        passwords = self.access.passwords(self.url)
        while True:
            given = [*headers, *self.access.credentials(self.url, passwords[0])]
            try:
                response = await self._send(path, given, body)
            except Stale:
                if not repeatable:
                    raise
                response = await self._send(path, given + _FRESH, body)
            if response.code not in REFUSED_CREDENTIALS:
                self.access.accepted(self.url, passwords[0])
            elif passwords := passwords[1:]:
                response.request.stopProducing()
                continue
            return response

    async def _send(self, path: str, headers: list[Header], body: Replayable | None) -> Response:
        method, producer, seconds = b"GET", None, CALL_SECONDS
        if body is not None:
            method, producer = b"POST", UploadProducer(body, None)
            seconds += body.length // SLOWEST_UPLOAD_BYTES_PER_SECOND
        url = (self.url + path).encode()
        asked: Deferred[Any] = self.access.relay.request(method, url, list(headers), producer)
        asked.addTimeout(seconds, self.clock, _too_late)
        response: Response = (await asked).original
        return response


def _too_late(_: Failure, seconds: float) -> None:
    raise TimedOut(f"no answer within {seconds:g} s")
