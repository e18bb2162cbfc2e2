"""The Prefer header of RFC 7240."""

import re
from typing import NamedTuple

from hairproxy.exchange import Exchange
from hairproxy.headers import Header, tokens

MAX_WAIT_SECONDS = 120

_OURS = re.compile(rb'(?:respond-async|wait\s*=\s*"?(\d{1,9})"?)\s*(?:;.*)?')


class Preference(NamedTuple):
    respond_async: bool = False
    wait_seconds: int = 0


def parse(exchange: Exchange) -> Preference:
    given = exchange.fields.get(b"prefer")
    if given is None:
        return Preference()
    found = [match[1] for token in tokens(given) if (match := _OURS.fullmatch(token))]
    wait = next((int(seconds) for seconds in found if seconds), 0)
    return Preference(None in found, min(wait, MAX_WAIT_SECONDS))


def without_ours(headers: list[Header]) -> list[Header]:
    """A worker that also knew respond-async would answer at once, and seem free while busy."""
    kept = []
    for name, value in headers:
        if name.lower() == b"prefer":
            others = (one for one in value.split(b",") if not _OURS.fullmatch(one.strip().lower()))
            if not (value := b",".join(others).strip()):
                continue
        kept.append((name, value))
    return kept
