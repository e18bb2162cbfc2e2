"""The public keys that tokens are checked with: a key set that is kept fresh, or a file."""

import base64
import json
import math
from collections.abc import Collection, Iterator
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple, get_args

import jwt
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec, ed448, ed25519, rsa
from cryptography.hazmat.primitives.serialization import load_pem_public_key

from hairproxy.config.schema import Algorithm, Jwt, Tls
from hairproxy.config.values import ConfigError
from hairproxy.errors import Cause, GatewayError
from hairproxy.http.agent import Agent
from hairproxy.http.client import fetch
from hairproxy.http.failures import CallFailed
from hairproxy.http.tls import ClientTls
from hairproxy.runtime import Deadline, Reactor, Shared, warn_once

FETCH_SECONDS = 5
FORCED_REFRESH_SECONDS = 10
_PUBLIC_MEMBERS = ("kty", "n", "e", "crv", "x", "y")
_CURVES = {"secp256r1": ["ES256"], "secp384r1": ["ES384"], "secp521r1": ["ES512"]}


class Key(NamedTuple):
    id: str | None
    algorithm: str | None
    public: Any


def _algorithms(key: Key) -> list[str]:
    """Those whose signatures this key can check."""
    possible: list[str] = []
    if isinstance(key.public, rsa.RSAPublicKey):
        possible = [name for name in get_args(Algorithm) if name.startswith(("RS", "PS"))]
    elif isinstance(key.public, ec.EllipticCurvePublicKey):
        possible = _CURVES.get(key.public.curve.name, [])
    elif isinstance(key.public, (ed25519.Ed25519PublicKey, ed448.Ed448PublicKey)):
        possible = ["EdDSA"]
    return [name for name in possible if key.algorithm in (None, name)]


def _mismatch(keys: list[Key], algorithms: Collection[str]) -> str | None:
    """Why no token could pass with these keys, if none could."""
    served = sorted({name for key in keys for name in _algorithms(key)})
    if any(name in algorithms for name in served):
        return None
    others = f", only for {', '.join(served)}" if served else ""
    return f"holds no key for jwt.algorithms ({', '.join(algorithms)}){others}"


def read_key_file(path: Path, algorithms: Collection[str]) -> list[Key]:
    try:
        pem = path.read_bytes()
        if b"BEGIN CERTIFICATE" in pem:
            keys = [Key(None, None, x509.load_pem_x509_certificate(pem).public_key())]
        else:
            keys = [Key(None, None, load_pem_public_key(pem))]
    except OSError as error:
        raise ConfigError(f"jwt.public_key_file: cannot read {path}: {error.strerror}") from None
    except ValueError:
        raise ConfigError(f"jwt.public_key_file: {path} holds no PEM public key") from None
    if mismatch := _mismatch(keys, algorithms):
        raise ConfigError(f"jwt.public_key_file: {path} {mismatch}")
    return keys


def parse_key_set(body: bytes, algorithms: Collection[str]) -> list[Key]:
    try:
        entries = json.loads(body)["keys"]
    except (ValueError, TypeError, KeyError, RecursionError):
        raise ValueError('it is not JSON of the form {"keys": [...]}') from None
    keys = list(_signing_keys(entries)) if isinstance(entries, list) else []
    if not keys:
        raise ValueError("it holds no public key for signatures")
    if mismatch := _mismatch(keys, algorithms):
        raise ValueError(f"it {mismatch}")
    return keys


def _signing_keys(entries: list[Any]) -> Iterator[Key]:
    """Key sets also list encryption keys and kinds that we do not know; those are passed over."""
    for entry in entries:
        try:
            if entry.get("use", "sig") != "sig" or entry["kty"] not in ("RSA", "EC", "OKP"):
                continue
            if "n" in entry or "x" in entry:
                public = jwt.PyJWK({k: entry[k] for k in _PUBLIC_MEMBERS if k in entry}).key
            else:
                certificate = base64.b64decode(entry["x5c"][0])
                public = x509.load_der_x509_certificate(certificate).public_key()
        except (jwt.PyJWTError, AttributeError, LookupError, TypeError, ValueError):
            continue
        algorithm = entry.get("alg") if entry.get("alg") in get_args(Algorithm) else None
        yield Key(None if entry.get("kid") is None else str(entry["kid"]), algorithm, public)


def key_set_trust(settings: Jwt) -> ClientTls | None:
    secure = settings.jwks_url is not None and settings.jwks_url.scheme == "https"
    return ClientTls(Tls(ca_file=settings.ca_file)) if secure else None


def needs_fetch(new: Jwt, old: Jwt | None) -> bool:
    """Whether a reload must try the key set before it can be known to work."""
    source = attrgetter("jwks_url", "ca_file", "algorithms")
    return new.jwks_url is not None and (old is None or source(new) != source(old))


async def fetch_key_set(reactor: Reactor, settings: Jwt, trust: ClientTls | None) -> list[Key]:
    url = settings.jwks_url
    assert url is not None
    try:
        accept = [(b"Accept", b"application/json, application/jwk-set+json")]
        agent = Agent(reactor, trust)
        status, body = await fetch(agent, url.origin + url.target, FETCH_SECONDS, accept)
        # A slash at the end is usually a slip, but some servers need it.
        if status != 200 and url.target.endswith("/") and (bare := url.target.rstrip("/")):
            status, body = await fetch(agent, url.origin + bare, FETCH_SECONDS, accept)
        if status != 200:
            hint = "; redirects are not followed" if 300 <= status < 400 else ""
            raise ValueError(f"it answers {status}{hint}")
        return parse_key_set(body, settings.algorithms)
    except (CallFailed, ValueError) as error:
        raise ConfigError(f"jwt.jwks_url: cannot use the key set at {url}: {error}") from None


class KeyRing:
    def __init__(self, reactor: Reactor) -> None:
        self.keys: list[Key] = []
        self.refreshes = {"ok": 0, "failed": 0}
        self.settings: Jwt | None = None
        self._reactor = reactor
        self._trust: ClientTls | None = None
        self._usable_until = math.inf
        self._next_forced = -math.inf
        self._refresh = Shared(self._fetch)
        self._alarm = Deadline(reactor, self._refresh_in_background)

    def configure(
        self, settings: Jwt | None, trust: ClientTls | None, keys: list[Key] | None
    ) -> None:
        """With `keys` None the present ones stay, until the usual refresh."""
        self.settings, self._trust = settings, trust
        if keys is not None:
            self._accept(keys)

    def stop(self) -> None:
        self._alarm.close()

    def require_usable(self) -> None:
        if self._reactor.seconds() > self._usable_until:
            raise GatewayError(Cause.KEYS_UNAVAILABLE, "tokens cannot be checked at present")

    async def candidates(self, key_id: object) -> list[Key]:
        """The keys that a token with this `kid` may have been signed with."""
        if key_id is None or (self.settings and self.settings.jwks_url is None):
            return self.keys
        key_id = str(key_id)
        if not any(key.id in (key_id, None) for key in self.keys):
            if self._refresh.running:
                await self._refresh()
            elif self._reactor.seconds() >= self._next_forced:
                self._next_forced = self._reactor.seconds() + FORCED_REFRESH_SECONDS
                await self._refresh()
        return [key for key in self.keys if key.id in (key_id, None)]

    def _accept(self, keys: list[Key]) -> None:
        if keys != self.keys:
            self.keys = keys
        if self.settings is not None and self.settings.jwks_url is not None:
            self._usable_until = self._reactor.seconds() + 2 * self.settings.cache_seconds
            self._alarm.after(self.settings.cache_seconds)
        else:
            self._usable_until = math.inf
            self._alarm.clear()

    def _refresh_in_background(self) -> None:
        self._refresh()

    async def _fetch(self) -> None:
        settings = self.settings
        if settings is None or settings.jwks_url is None:
            return
        try:
            keys = await fetch_key_set(self._reactor, settings, self._trust)
        except ConfigError as error:
            self.refreshes["failed"] += 1
            warn_once("key set", str(error))
            self._alarm.after(min(FETCH_SECONDS, settings.cache_seconds / 5))
        else:
            self.refreshes["ok"] += 1
            if self.settings is not None and self.settings.jwks_url == settings.jwks_url:
                self._accept(keys)
