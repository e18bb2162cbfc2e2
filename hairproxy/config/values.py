"""Values that need more than a JSON type: secrets, URLs, networks and file paths."""

import hashlib
import ipaddress
import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

DEFAULT_PORTS = {"http": 80, "https": 443}
MIN_KEY_LENGTH = 16


class ConfigError(Exception):
    """A fault that the operator must mend. The text names the key, and never a secret."""


class _Value:
    """Not a dataclass, which msgspec would read field by field and a repr would spill."""

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(tuple(vars(self).values()))


class Secret(_Value):
    def __init__(self, value: str) -> None:
        self.value = value

    @classmethod
    def parse(cls, written: object) -> "Secret":
        match written:
            case str():
                value = written
            case {"env": str(name), **rest} if not rest:
                if name not in os.environ:
                    raise ValueError(f"the environment variable {name} is not set")
                value = os.environ[name]
            case {"file": str(path), **rest} if not rest:
                try:
                    value = Path(path).read_text("utf-8-sig")
                except OSError as error:
                    raise ValueError(f"cannot read {path}: {error.strerror}") from None
                except UnicodeDecodeError:
                    raise ValueError(f"{path} is not UTF-8 text") from None
            case _:
                raise ValueError('expected a string, {"env": NAME} or {"file": PATH}')
        value = value.strip()
        if not value:
            raise ValueError("the secret is empty")
        if not value.isprintable():
            raise ValueError("the secret holds a line break or a control character")
        return cls(value)


def _one_or_more(written: object) -> list[object]:
    items = written if isinstance(written, list) else [written]
    if not items:
        raise ValueError("the list is empty")
    return items


class Secrets(_Value):
    """One secret, or during a rotation a list of them, newest first."""

    def __init__(self, values: tuple[bytes, ...]) -> None:
        self.values = values

    @classmethod
    def parse(cls, written: object) -> "Secrets":
        return cls(tuple(Secret.parse(item).value.encode() for item in _one_or_more(written)))


def key_digest(key: bytes) -> bytes:
    """A key is long and random, so a quick hash is safe, and so is looking one up in a dict."""
    return hashlib.sha256(key).digest()


class KeyHashes(_Value):
    """A client's keys. Each is written as a secret or as its hash, and only the hash is kept."""

    def __init__(self, digests: tuple[bytes, ...], weak: bool) -> None:
        self.digests = digests
        self.weak = weak

    @classmethod
    def parse(cls, written: object) -> "KeyHashes":
        digests, weak = zip(*map(cls._digest, _one_or_more(written)), strict=True)
        if key_digest(b"") in digests:
            raise ValueError("sha256: this is the hash of an empty key")
        return cls(digests, any(weak))

    @staticmethod
    def _digest(written: object) -> tuple[bytes, bool]:
        """The hash, and whether the key is known to be short."""
        if not isinstance(written, dict) or written.keys() != {"sha256"}:
            key = Secret.parse(written).value
            return key_digest(key.encode()), len(key) < MIN_KEY_LENGTH
        if not re.fullmatch(r"\s*[0-9a-fA-F]{64}\s*", str(written["sha256"])):
            raise ValueError("sha256: expected 64 hexadecimal digits")
        return bytes.fromhex(str(written["sha256"])), False


class Url(_Value):
    """An http(s) URL in one spelling, so that equal addresses compare equal."""

    def __init__(self, scheme: str, host: str, port: int, path: str, query: str) -> None:
        self.scheme, self.host, self.port, self.path, self.query = scheme, host, port, path, query

    @classmethod
    def parse(cls, written: object) -> "Url":
        if not isinstance(written, str):
            raise ValueError("expected a URL as a string")
        parts = urlsplit(written.strip())
        if parts.scheme not in DEFAULT_PORTS or not parts.hostname:
            raise ValueError("expected a URL that starts with http:// or https:// and a host")
        if parts.username is not None:
            raise ValueError("the URL must not hold a user name or password")
        host = parts.hostname.encode("idna").decode()
        if not host.replace(".", "").replace("-", "").replace("_", "").replace(":", "").isalnum():
            raise ValueError(f"{host!r} is not a host name")
        if parts.port == 0:
            raise ValueError("the port must be between 1 and 65535")
        path, query = (quote(part, "/%:@!$&'()*+,;=?") for part in (parts.path, parts.query))
        return cls(parts.scheme, host, parts.port or DEFAULT_PORTS[parts.scheme], path, query)

    @property
    def authority(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port == DEFAULT_PORTS[self.scheme] else f"{host}:{self.port}"

    @property
    def origin(self) -> str:
        return f"{self.scheme}://{self.authority}"

    @property
    def target(self) -> str:
        return (self.path or "/") + (f"?{self.query}" if self.query else "")

    def __str__(self) -> str:
        """The URL without its query, which may hold a secret."""
        return self.origin + self.path


class BaseUrl(Url):
    """A URL that paths are added to."""

    @classmethod
    def parse(cls, written: object) -> "BaseUrl":
        url = Url.parse(written)
        if url.query:
            raise ValueError("the URL must not have a query")
        return cls(url.scheme, url.host, url.port, url.path.rstrip("/"), "")


class Network(_Value):
    def __init__(self, addresses: ipaddress.IPv4Network | ipaddress.IPv6Network) -> None:
        self.addresses = addresses

    @classmethod
    def parse(cls, written: object) -> "Network":
        if not isinstance(written, str):
            raise ValueError("expected an address or a network as a string")
        return cls(ipaddress.ip_network(written.strip(), strict=False))


def parse_path(written: object) -> Path:
    if not isinstance(written, str) or not written.strip() or "\0" in written:
        raise ValueError("expected a path as a string")
    return Path(written.strip()).absolute()


def parse_value(kind: Any, written: object) -> object:
    return parse_path(written) if kind is Path else kind.parse(written)


def value_schema(kind: type) -> dict[str, Any]:
    """The JSON Schema of each type above."""
    if kind not in (Secret, Secrets, KeyHashes):
        return {"type": "string"}
    indirect = [
        {
            "type": "object",
            "properties": {key: {"type": "string"}},
            "required": [key],
            "additionalProperties": False,
        }
        for key in ["env", "file"] + ["sha256"] * (kind is KeyHashes)
    ]
    one = [{"type": "string"}, *indirect]
    many = [{"type": "array", "items": {"anyOf": one}, "minItems": 1}]
    return {"anyOf": one if kind is Secret else one + many}
