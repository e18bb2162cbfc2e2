"""Uploads the next request's files while the worker still computes, which keeps them out of its
idle gap. It is a guess: a request that goes to another worker is uploaded there as usual.
"""

import contextlib

from hairproxy.comfyui.bundle import read_manifest
from hairproxy.comfyui.following import Following
from hairproxy.comfyui.uploads import Uploads
from hairproxy.drivers.run import RunListener
from hairproxy.errors import GatewayError
from hairproxy.exchange import Exchange
from hairproxy.http.failures import CallFailed
from hairproxy.scheduling.health import doubled

FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.005, 0.5
GUESSES = 3


async def upload_ahead(uploads: Uploads, prompt: Following, listener: RunListener) -> None:
    guesses: list[Exchange] = []
    pauses = 0
    while len(guesses) < GUESSES:
        if not await prompt.lasts(doubled(FIRST_PAUSE_SECONDS, pauses, LONGEST_PAUSE_SECONDS)):
            break
        pauses += 1
        exchange = listener.upcoming()
        if exchange is None or exchange in guesses:
            continue
        guesses.append(exchange)
        if (bundle := exchange.upload) is not None and exchange.request.kind == "comfyui":
            # Its own run reports any trouble. EOFError means that the request has ended.
            with (
                contextlib.suppress(CallFailed, GatewayError, EOFError),
                contextlib.ExitStack() as held,
            ):
                manifest, _ = await read_manifest(bundle)
                await uploads.put(exchange.request.caller, bundle, manifest, held)
