"""Which addresses may join. A joined worker gets users' uploads and its pool's credentials."""

import ipaddress
from collections.abc import Iterable

from hairproxy.config.schema import Config, Join
from hairproxy.config.values import BaseUrl
from hairproxy.errors import Cause, GatewayError

# Clouds hand out a machine's own credentials here, as they do at a link-local address.
_METADATA = frozenset(map(ipaddress.ip_address, ("fd00:ec2::254", "100.100.100.200")))


class Admission:
    def __init__(self, config: Config, own_ports: Iterable[int]) -> None:
        urls = [url for upstream in config.upstreams.values() for url in upstream.urls]
        self._configured = {(_place(url.host), url.port) for url in urls}
        self._own = {(_place("localhost"), port) for port in own_ports}

    def refusal(self, join: Join, url: BaseUrl, address: str) -> GatewayError | None:
        """`address` is the one that the URL's host stands for."""
        ip = _parsed(address)
        if ip.is_link_local or ip.is_multicast or ip.is_unspecified or ip in _METADATA:
            return GatewayError(Cause.FORBIDDEN, f"{ip} can never be a worker's address")
        if not any(ip in one.addresses for one in join.networks):
            return GatewayError(Cause.FORBIDDEN, f"{ip} is not in this upstream's join.networks")
        places = {(_place(host), url.port) for host in (url.host, address)}
        if places & self._own:
            return GatewayError(Cause.FORBIDDEN, "that is the gateway's own address")
        # Or it could lower that worker's cap, or open a way past its route's guard.
        if places & self._configured:
            return GatewayError(Cause.CONFLICT, "a worker in the config has that address")
        return None


def _parsed(address: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    ip = ipaddress.ip_address(address)
    return getattr(ip, "ipv4_mapped", None) or ip


def _place(host: str) -> str:
    try:
        ip = _parsed(host)
    except ValueError:
        return host
    return "localhost" if str(ip) in ("127.0.0.1", "::1") else str(ip)
