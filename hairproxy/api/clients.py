"""Who a request is from, and where it thinks it has come to."""

import ipaddress
import random
import re
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import NamedTuple

from hairproxy.config.values import Network
from hairproxy.exchange import Request
from hairproxy.http.parsing import Head
from hairproxy.images.names import uuid_from

UNIX_PEER = "unix"
CACHED_ADDRESSES = 4096

_SANE_ID = re.compile(rb"[\w.:@=+/|-]{1,128}")
_HOST = re.compile(rb"(?:[\w.~-]{1,253}|\[[0-9a-fA-F:.]{2,45}\])(?::\d{0,5})?")
# Load balancers add ports, brackets, zones and quotes.
_HOP = re.compile(r'"?(?:\[([^%\]]+)[^\]]*\](?::\d+)?|([\d.]+):\d+|([^%"]+)[^"]*)"?')


class Address(NamedTuple):
    text: str
    # What it is counted as: one IPv6 customer has a whole /64.
    client: str
    trusted: bool
    internal: bool


class Clients:
    def __init__(self, trusted_proxies: Iterable[Network]) -> None:
        self._trusted = [network.addresses for network in trusted_proxies]
        self.address = lru_cache(CACHED_ADDRESSES)(self._address)

    def _address(self, written: str) -> Address | None:
        if written == UNIX_PEER:
            return Address(written, written, True, True)
        found = _HOP.fullmatch(written.strip())
        try:
            address = ipaddress.ip_address(found[1] or found[2] or found[3] if found else "")
        except ValueError:
            return None
        address = getattr(address, "ipv4_mapped", None) or address
        text = client = str(address)
        if address.version == 6 and not address.is_loopback:
            client = f"{ipaddress.IPv6Address(int(address) >> 64 << 64)}/64"
        trusted = any(address in network for network in self._trusted)
        return Address(text, client, trusted, address.is_private)

    def request(
        self, head: Head, peer_host: str, secure: bool, own_host: Callable[[], bytes]
    ) -> Request:
        """Its `host` is empty if the client gave none that can be used."""
        fields = head.fields
        given = fields.get(b"x-request-id")
        peer = client = self.address(peer_host)
        assert peer is not None and client is not None
        host = fields.get(b"host", b"") if head.http_11 or b"host" in fields else own_host()
        scheme = b"https" if secure else b"http"
        if peer.trusted:
            if chain := fields.get(b"x-forwarded-for"):
                client = self._first_untrusted(chain, peer)
            if forwarded := fields.get(b"x-forwarded-proto"):
                scheme = b"https" if _first(forwarded).lower() == b"https" else b"http"
            if forwarded := fields.get(b"x-forwarded-host"):
                host = _first(forwarded)
        return Request(
            id=given.decode() if given and _SANE_ID.fullmatch(given) else _new_id(),
            method=head.method,
            target=head.target,
            headers=head.headers,
            peer=peer.text,
            client=client.client,
            trusted=peer.trusted,
            scheme=scheme,
            host=host if _HOST.fullmatch(host) else b"",
            has_body=head.framing is not None,
            route="none",
            identity=[],
        )

    def _first_untrusted(self, chain: bytes, nearest: Address) -> Address:
        """Going from the right: whatever stands further left, the client may have made up."""
        for hop in reversed(chain.decode("latin-1").split(",")):
            if not hop.strip():
                continue
            address = self.address(hop[:100])
            if address is None:
                break
            nearest = address
            if not address.trusted:
                break
        return nearest


def _new_id() -> str:
    """It need not be secret, which saves a system call."""
    return uuid_from(random.randbytes(16), "4")


def _first(value: bytes) -> bytes:
    return value.partition(b",")[0].strip()
