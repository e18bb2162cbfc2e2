"""The soak's clients. Each action returns a word for how it went, and raises if that is wrong."""

import contextlib
import random
import socket
import time
import uuid

import httpx

from tests.support.case import GROW, post_head
from tests.support.workers import PNG


class Client:
    def __init__(self, soak, seed):
        self._soak = soak
        self._random = random.Random(seed)
        address = {"X-Forwarded-For": f"127.0.2.{self._random.randrange(256)}"}
        self.http = httpx.Client(timeout=60, headers=address, trust_env=False)

    def run(self):
        actions = [self.plain] * 6 + [self.job, self.retried, self.stream, self.hang_up]
        while time.monotonic() < self._soak.load_ends:
            action, gateway = self._random.choice(actions), self._random.choice(self._soak.gateways)
            began = time.monotonic()
            size = self._random.choice([2000, 2000, 100_000, 3_000_000])
            try:
                word = action(gateway, PNG + self._random.randbytes(size))
            except Exception as error:
                if isinstance(error, httpx.TransportError) and self._soak.was_killed(
                    gateway, began
                ):
                    word = "its instance was killed"
                else:
                    word = "WRONG"
                    self._soak.problems.append(f"{action.__name__}: {error!r}")
            self._soak.count(f"{action.__name__}: {word}")
            if word != "served":
                time.sleep(0.05)

    def judge(self, gateway, reply, photo):
        body = reply.json()
        if reply.status_code == 503:
            assert body["code"] == 1007 and reply.headers["retry-after"], body
            return "1007"
        assert reply.status_code == 200, (reply.status_code, body)
        image = self.http.get(gateway.url + httpx.URL(body["data"]["x_url"]).path)
        assert image.content == photo, "the URL holds other bytes"
        return "served"

    def plain(self, gateway, photo):
        return self.judge(gateway, self.http.post(gateway.url + GROW, content=photo), photo)

    def job(self, gateway, photo):
        headers = {"Prefer": "respond-async", "Authorization": "a client's own"}
        headers["X-Request-Id"] = f"job-{uuid.uuid4()}"
        reply = self.http.post(gateway.url + GROW, content=photo, headers=headers)
        if reply.status_code != 202:
            return self.judge(gateway, reply, photo)
        path, deadline = reply.headers["location"], time.monotonic() + 90
        while time.monotonic() < deadline:
            gateway = self._random.choice(self._soak.gateways)
            with contextlib.suppress(httpx.TransportError):
                status = self.http.get(gateway.url + path, headers={"Prefer": "wait=5"})
                assert status.status_code != 404, "an accepted job was lost"
                if status.json().get("status") in ("done", "failed"):
                    result = self.http.get(f"{gateway.url}{path}/result")
                    # Without Redis the job, and so the shape of its errors, is unknown: ask again.
                    if result.status_code != 503 or "error" not in result.json():
                        return self.judge(gateway, result, photo)
            time.sleep(0.05)
        raise AssertionError("an accepted job never ended")

    def retried(self, gateway, photo):
        key = str(uuid.uuid4())
        self._abandon(gateway, post_head(len(photo), more=f"Idempotency-Key: {key}\r\n") + photo)
        reply = self.http.post(gateway.url + GROW, content=photo, headers={"Idempotency-Key": key})
        return self.judge(gateway, reply, photo)

    def stream(self, gateway, photo):
        try:
            reply = self.http.post(f"{gateway.url}/stream", content=photo)
        except httpx.RemoteProtocolError as error:
            if "complete message body" in str(error):
                return "visibly cut"
            raise
        if reply.status_code in (503, 504):
            return reply.json()["error"]["code"]
        assert reply.content == photo, "a stream looked whole, and was not"
        return "served"

    def hang_up(self, gateway, photo):
        """In the head, in the body, in the queue, in the job or in the reply."""
        request = post_head(len(photo), self._random.choice([GROW, GROW, "/stream"])) + photo
        self._abandon(gateway, request[: self._random.choice([20, len(photo) // 2, None, None])])
        return "done"

    def _abandon(self, gateway, data):
        address = ("127.0.0.1", gateway.port)
        with contextlib.suppress(OSError), socket.create_connection(address, 10) as connection:
            connection.sendall(data)
            time.sleep(self._random.uniform(0, 0.1))
