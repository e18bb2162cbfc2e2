"""A stand-in for ComfyUI 0.3.64, with knobs for what real servers do only on a bad day.

Run it in the test's process, or as `python -m tests.support.comfyui PORT FOLDER` to kill it.
"""

import contextlib
import email
import itertools
import json
import mimetypes
import socket
import sys
import threading
import uuid
from pathlib import Path
from urllib.parse import parse_qsl, unquote

from wsproto import ConnectionType, WSConnection, events
from wsproto.utilities import LocalProtocolError

from tests.support import comfyui_nodes as nodes
from tests.support.comfyui_execution import Execution
from tests.support.workers import Worker

FOLDERS = ("input", "output", "temp")


class ComfyUI(Worker):
    # The knobs. See also `gate`, `models`, `node_names`, `before`, `drop_sockets` and `restart`.
    out_of_memory = False
    interruptible = True
    takes_sockets = True
    # So many of the next prompts are queued, but the connection drops in place of the answer.
    answers_to_lose = 0

    def __init__(self, folder, port=None):
        self.folder = Path(folder)
        for name in FOLDERS:
            (self.folder / name).mkdir(parents=True, exist_ok=True)
        # A Slow node waits while this is clear.
        self.gate = threading.Event()
        self.gate.set()
        self.models, self.node_names = [], set(nodes.NODES)
        # Sees each call first. If it returns true, it has dealt with the call.
        self.before = lambda call: False
        # Every prompt that began to run, as [number, id, graph, extra_data, outputs].
        self.executed = []
        self.clients = {}
        self._state = threading.Condition()
        super().__init__(self._route, port=port)

    def start(self):
        self.running, self.pending, self.history, self.cache = None, [], {}, {}
        self._numbers = itertools.count()
        self._executor = threading.Thread(target=self._execute, daemon=True)
        self._executor.start()
        super().start()

    def stop(self):
        with self._state:
            self._executor = self.running = None
            self._state.notify_all()
        super().stop()

    def restart(self):
        """The queue, the history and the cache are lost. Files stay, but for temporary ones."""
        self.stop()
        for file in (self.folder / "temp").glob("*.*"):
            file.unlink()
        self.start()

    def drop_sockets(self):
        for _, connection in list(self.clients.values()):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def annotated(self, name):
        for kind in FOLDERS:
            if name.endswith(f" [{kind}]"):
                return self.folder / kind / name.removesuffix(f" [{kind}]")
        return self.folder / "input" / name

    # Running prompts.

    def _execute(self):
        me = threading.current_thread()
        while True:
            with self._state:
                self._state.wait_for(lambda: self.pending or self._executor is not me)
                if self._executor is not me:
                    return
                self.pending.sort(key=lambda item: item[0])
                execution = self.running = Execution(self, self.pending.pop(0))
                self.executed.append(execution.item)
                self._announce()
            entry = execution.run()
            with self._state:
                if self.running is execution:
                    self.history[execution.id], self.running = entry, None
                    self._announce()
                    end = {"type": "executing", "data": {"node": None, "prompt_id": execution.id}}
                    if execution.client is not None:
                        self.send(end, execution.client)

    def _status(self):
        return {"exec_info": {"queue_remaining": len(self.pending) + bool(self.running)}}

    def _announce(self):
        self.send({"type": "status", "data": {"status": self._status()}})

    def send(self, message, client=None):
        data = message if isinstance(message, bytes) else json.dumps(message)
        with self._state:
            for name, (protocol, connection) in self.clients.items():
                if client in (None, name):
                    with contextlib.suppress(OSError, LocalProtocolError):
                        connection.sendall(protocol.send(events.Message(data)))

    # HTTP.

    def _handle(self, call):
        assert call.body is not None
        self.calls.append(call)
        self._route(call)

    def _route(self, call):
        path, _, query = call.target.partition("?")
        call.path = path.removeprefix("/api")
        call.query = dict(parse_qsl(query, keep_blank_values=True))
        if self.before(call):
            return None
        origin = call.headers["origin"]
        if origin and origin.partition("//")[2] != call.headers["host"]:
            return call.reply(b"", 403, kind=None)
        name, _, rest = call.path[1:].partition("/")
        handler = getattr(self, f"_{call.method.lower()}_{name}", None)
        try:
            answer = handler(call, unquote(rest)) if handler else 404
        except (ValueError, LookupError, AttributeError, TypeError, RecursionError):
            answer = 500
        if isinstance(answer, int):
            call.reply(b"", answer, kind="text/plain")
        elif answer is not None:
            call.reply(answer, kind="application/json; charset=utf-8")

    def _get_system_stats(self, call, _):
        system = {"os": "posix", "comfyui_version": "0.3.64", "argv": ["main.py", "--cpu"]}
        memory = dict.fromkeys(("vram_total", "vram_free"), 1 << 33)
        device = {"name": "cpu", "type": "cpu", "index": None, **memory}
        return {"system": system | {"ram_total": 1 << 33, "ram_free": 1 << 32}, "devices": [device]}

    def _get_object_info(self, call, name):
        names = [one for one in sorted(self.node_names) if name in ("", one)]
        return {one: nodes.describe(self, one) for one in names}

    def _get_prompt(self, call, _):
        return self._status()

    def _post_prompt(self, call, _):
        body, number = json.loads(call.body), next(self._numbers)
        if "prompt" not in body:
            error, targets, faults = nodes.problem("no_prompt", "No prompt provided"), [], {}
        else:
            error, targets, faults = nodes.validate(self, body["prompt"])
        if error:
            return call.reply({"error": error, "node_errors": faults}, 400)
        number = body.get("number", -number if body.get("front") else number)
        prompt_id, extra = str(body.get("prompt_id", uuid.uuid4())), body.get("extra_data", {})
        if "client_id" in body:
            extra["client_id"] = body["client_id"]
        with self._state:
            self.pending.append([number, prompt_id, body["prompt"], extra, targets])
            self._announce()
            self._state.notify_all()
        if self.answers_to_lose:
            self.answers_to_lose -= 1
            return call.hang_up()
        return {"prompt_id": prompt_id, "number": number, "node_errors": faults}

    def _get_queue(self, call, _):
        with self._state:
            running = [self.running.item] if self.running else []
            return {"queue_running": running, "queue_pending": list(self.pending)}

    def _post_queue(self, call, _):
        body = json.loads(call.body)
        with self._state:
            kept = [item for item in self.pending if item[1] not in body.get("delete", ())]
            self.pending = [] if body.get("clear") else kept
            self._announce()
        return 200

    def _post_interrupt(self, call, _):
        wanted = json.loads(call.body or "{}").get("prompt_id")
        if (running := self.running) and wanted in (None, running.id):
            running.interrupted = True
        return 200

    def _get_history(self, call, prompt_id):
        with self._state:
            entries = [one for one in self.history.items() if prompt_id in ("", one[0])]
        return dict(entries[-int(call.query.get("max_items", 0)) :])

    def _post_history(self, call, _):
        body = json.loads(call.body)
        with self._state:
            for prompt_id in list(self.history) if body.get("clear") else body.get("delete", ()):
                self.history.pop(prompt_id, None)
        return 200

    def _inside(self, kind, subfolder, name):
        root = (self.folder / kind).resolve()
        path = (root / subfolder / name).resolve()
        return path if name and kind in FOLDERS and path.is_relative_to(root) else None

    def _get_view(self, call, _):
        query = {"type": "output", "subfolder": "", "filename": "", **call.query}
        path = self._inside(query["type"], query["subfolder"], Path(query["filename"]).name)
        if path is None or not path.is_file():
            return 404 if path else 400
        call.reply(path.read_bytes(), kind=mimetypes.guess_type(path)[0])

    def _post_upload(self, call, rest):
        if rest != "image":
            return 404
        head = f"Content-Type: {call.headers['content-type']}\r\n\r\n".encode()
        parts = email.message_from_bytes(head + call.body).get_payload()
        form = {one.get_param("name", header="content-disposition"): one for one in parts}
        if (file := form.pop("image", None)) is None:
            return 400
        form = {"type": "input", "subfolder": ""} | {k: v.get_payload() for k, v in form.items()}
        first = path = self._inside(form["type"], form["subfolder"], file.get_filename())
        if path is None:
            return 400
        content, copies = file.get_payload(decode=True), itertools.count(1)
        overwrite = form.get("overwrite") in ("true", "1")
        while not overwrite and path.exists() and path.read_bytes() != content:
            path = first.with_stem(f"{first.stem} ({next(copies)})")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        return {"name": path.name, "subfolder": form["subfolder"], "type": form["type"]}

    def _get_ws(self, call, _):
        if not self.takes_sockets:
            return 502
        name = call.query.get("clientId") or uuid.uuid4().hex
        protocol = WSConnection(ConnectionType.SERVER)
        headers = [(key.lower().encode(), value.encode()) for key, value in call.headers.items()]
        protocol.initiate_upgrade_connection(headers, call.target)
        call.hang_up()
        with self._state:
            call.send(protocol.send(events.AcceptConnection()))
            self.clients[name] = protocol, call.connection
            self.send({"type": "status", "data": {"status": self._status(), "sid": name}}, name)
            if (running := self.running) and running.client == name and running.node_id:
                self.send({"type": "executing", "data": {"node": running.node_id}}, name)
        try:
            while data := call.connection.recv(1 << 16):
                with self._state:
                    protocol.receive_data(data)
                    for event in protocol.events():
                        if isinstance(event, (events.Ping, events.CloseConnection)):
                            call.send(protocol.send(event.response()))
        finally:
            # As in ComfyUI, this also silences a newer socket that has the same id.
            with self._state:
                self.clients.pop(name, None)


if __name__ == "__main__":
    ComfyUI(sys.argv[2], int(sys.argv[1]))
    threading.Event().wait()
