"""Simulated GPUs. They sleep, so figures from them do not depend on the machine's speed."""

import asyncio
import base64
import contextlib
import json
import os
import time

PIECE = 32 * 1024


class Link:
    """One direction of a worker's line, shared by all its connections."""

    def __init__(self, mbit):
        self.seconds_per_byte, self.free_at = 8 / (mbit * 1e6) if mbit else 0, 0.0

    async def carry(self, size):
        now = time.monotonic()
        self.free_at = max(self.free_at, now - 0.004) + size * self.seconds_per_byte
        if self.free_at > now:
            await asyncio.sleep(self.free_at - now)


class Gpu:
    """Reads a whole request, computes, then answers, as a FastAPI or Flask worker does."""

    def __init__(self, setup):
        self.setup, self.up, self.down = setup, Link(setup.mbit), Link(setup.mbit)
        self.loaded, self.computing, self.peak = None, 0, 0
        image = base64.b64encode(b"\x89PNG\r\n\x1a\n" + os.urandom(setup.image_bytes))
        self.reply = json.dumps({"data": {"image_base64": image.decode()}}).encode()

    async def serve(self, reader, writer):
        with contextlib.suppress(OSError, asyncio.IncompleteReadError, asyncio.CancelledError):
            while True:
                head = (await reader.readuntil(b"\r\n\r\n")).lower()
                is_job = head.startswith(b"post")
                await self.send(writer, await self.run(reader, head) if is_job else b"{}")
        writer.close()

    async def run(self, reader, head):
        left, body = int(head.split(b"content-length:")[1].split()[0]), []
        while left:
            body.append(await reader.read(min(left, PIECE)))
            if not body[-1]:
                raise OSError("the upload was cut")
            left -= len(body[-1])
            await self.up.carry(len(body[-1]))
        model = body[0].split(b'"')[3]
        self.computing += 1
        self.peak = max(self.peak, self.computing)
        switches, self.loaded = self.loaded not in (None, model), model
        await asyncio.sleep(self.setup.job_seconds + switches * self.setup.load_seconds)
        self.computing -= 1
        return self.reply

    async def send(self, writer, body):
        head = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
        writer.write(head % len(body))
        for at in range(0, len(body), PIECE):
            await self.down.carry(len(body[at : at + PIECE]))
            writer.write(body[at : at + PIECE])
            await writer.drain()
