"""Twisted's endpoint strings, and the listening sockets that they stand for.

Twisted's own endpoints cannot send a certificate's chain from one file, renew it, or share a
port, and their backlog is 50.
"""

import contextlib
import os
import socket
import stat
from dataclasses import dataclass
from pathlib import Path

from OpenSSL import SSL

from hairproxy.config.values import ConfigError
from hairproxy.http.internals import split_endpoint, systemd_sockets
from hairproxy.http.tls import server_context

BACKLOG = 4096
_TLS_OPTIONS = {"privateKey", "certKey", "extraCertChain"}
# For each kind, the name of its unnamed argument, and its other options.
_KINDS = {
    "tcp": ("port", {"interface", "backlog"}),
    "tcp6": ("port", {"interface", "backlog"}),
    "ssl": ("port", {"interface", "backlog", *_TLS_OPTIONS}),
    "unix": ("address", {"mode", "backlog", "lockfile"}),
    "systemd": ("domain", {"index", "name", *_TLS_OPTIONS}),
}


@dataclass(frozen=True)
class Endpoint:
    description: str
    kind: str
    options: dict[str, str]

    @property
    def secure(self) -> bool:
        return self.kind == "ssl" or "privateKey" in self.options

    @property
    def address(self) -> object:
        """Whatever the interface, one port counts as one address."""
        return [self.options.get(key) for key in ("port", "address", "index", "name")]

    @property
    def identity(self) -> object:
        """What a reload cannot change. The certificate's files it can."""
        fixed = {key: value for key, value in self.options.items() if key not in _TLS_OPTIONS}
        return self.kind, fixed, self.secure

    @property
    def key_file(self) -> Path:
        return Path(self.options.get("privateKey", "server.pem"))

    @property
    def certificate_files(self) -> list[Path]:
        files = [self.options.get("certKey", self.key_file), self.options.get("extraCertChain")]
        return [Path(one) for one in files if one]

    def load_context(self) -> SSL.Context | None:
        return server_context(self.key_file, *self.certificate_files) if self.secure else None

    def bind(self, reuse_port: bool) -> socket.socket:
        options = self.options
        backlog = int(options.get("backlog", BACKLOG))
        try:
            if self.kind == "systemd":
                return _from_systemd(options)
            if self.kind == "unix":
                return _bind_unix(options["address"], int(options.get("mode", "666"), 8), backlog)
            interface = options.get("interface", "::" if self.kind == "tcp6" else "")
            return socket.create_server(
                (interface, int(options["port"])),
                family=socket.AF_INET6 if ":" in interface else socket.AF_INET,
                backlog=backlog,
                reuse_port=reuse_port,
                dualstack_ipv6=interface == "::",
            )
        except OSError as error:
            reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error
            raise ConfigError(f"cannot listen on {self.description}: {reason}") from None


def parse_endpoint(description: str) -> Endpoint:
    try:
        arguments, options = split_endpoint(description.strip())
    except (RuntimeError, StopIteration):
        raise ConfigError("the endpoint ends in a backslash") from None
    if not arguments or arguments[0] not in _KINDS:
        raise ConfigError("expected an endpoint that starts with tcp:, ssl:, unix: or systemd:")
    kind, *unnamed = arguments
    first, others = _KINDS[kind]
    if len(unnamed) > 1:
        raise ConfigError(r"expected KEY=VALUE after the first value; write a colon in one as \\:")
    options.update(zip([first], unnamed, strict=False))
    if unknown := options.keys() - others - {first}:
        raise ConfigError(f"unknown option {min(unknown)}; there are: {', '.join(sorted(others))}")
    if kind == "systemd" and ("index" in options) == ("name" in options):
        raise ConfigError("needs either index= or name=")
    if kind != "systemd" and not options.get(first):
        raise ConfigError(f"needs a {first}")
    for key, base in (("port", 10), ("backlog", 10), ("index", 10), ("mode", 8)):
        with contextlib.suppress(ValueError):
            if 0 <= int(options.get(key, "0"), base) <= 65535:
                continue
        raise ConfigError(f"{key} must be a number up to 65535")
    return Endpoint(description, kind, options)


def _from_systemd(options: dict[str, str]) -> socket.socket:
    try:
        if "name" in options:
            descriptor = systemd_sockets().inheritedNamedDescriptors()[options["name"]]
        else:
            descriptor = systemd_sockets().inheritedDescriptors()[int(options["index"])]
    except LookupError:
        raise OSError("systemd passed no such socket") from None
    return socket.socket(fileno=descriptor)


def _bind_unix(path: str, mode: int, backlog: int) -> socket.socket:
    with socket.socket(socket.AF_UNIX) as other:
        if other.connect_ex(path) != 0 and os.path.exists(path):
            if stat.S_ISSOCK(os.stat(path).st_mode):
                os.unlink(path)  # Left by a process that is gone.
    listener = socket.create_server(path, family=socket.AF_UNIX, backlog=backlog)
    os.chmod(path, mode)
    return listener
