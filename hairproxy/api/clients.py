"""Who a request is from, and where it thinks it has come to."""

import ipaddress
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from hairproxy.config.values import Network
from hairproxy.exchange import Exchange
from hairproxy.images.names import random_uuid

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

    def identify(self, exchange: Exchange, peer_host: str, secure: bool) -> None:
        fields = exchange.fields
        given = fields.get(b"x-request-id")
        exchange.id = given.decode() if given and _SANE_ID.fullmatch(given) else random_uuid("4")
        peer = self.address(peer_host)
        assert peer is not None
        exchange.peer, exchange.client, exchange.trusted = peer.text, peer.client, peer.trusted
        host = fields.get(b"host", b"")
        exchange.scheme = b"https" if secure else b"http"
        if peer.trusted:
            if chain := fields.get(b"x-forwarded-for"):
                exchange.client = self._first_untrusted(chain, peer).client
            if scheme := fields.get(b"x-forwarded-proto"):
                exchange.scheme = b"https" if _first(scheme).lower() == b"https" else b"http"
            if forwarded := fields.get(b"x-forwarded-host"):
                host = _first(forwarded)
        exchange.host = host if _HOST.fullmatch(host) else b""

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


def _first(value: bytes) -> bytes:
    return value.partition(b",")[0].strip()
