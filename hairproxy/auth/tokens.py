"""Checks bearer tokens, and remembers the good ones."""

import math
import re
import time
from collections import OrderedDict
from collections.abc import Collection
from typing import Any

import jwt

from hairproxy.auth import claims as read
from hairproxy.auth.identity import Identity, apart_from_clients, encoded, headers_for, joined
from hairproxy.auth.keys import Key, KeyRing
from hairproxy.config.schema import MIB, Jwt, as_list
from hairproxy.errors import Cause, GatewayError

CACHE_BYTES = 16 * MIB
ENTRY_OVERHEAD_BYTES = 1000

BEARER = re.compile(rb"bearer[ \t]+(.+)", re.IGNORECASE)
_REASONS = {
    jwt.ExpiredSignatureError: "the token has expired",
    jwt.ImmatureSignatureError: "the token is not valid yet",
    jwt.InvalidIssuerError: "the token is from another issuer",
    jwt.MissingRequiredClaimError: "the token names no issuer",
}


def unauthorized(cause: Cause, message: str) -> GatewayError:
    challenge = b"Bearer" if cause is Cause.NO_TOKEN else b'Bearer error="invalid_token"'
    return GatewayError(cause, message, headers=((b"WWW-Authenticate", challenge),))


def bearer_token(authorization: bytes | None) -> bytes:
    found = BEARER.fullmatch(authorization or b"")
    if found is None:
        raise unauthorized(Cause.NO_TOKEN, "the request has no bearer token")
    return found[1]


class Verifier:
    def __init__(
        self,
        settings: Jwt,
        ring: KeyRing,
        route_roles: Collection[str],
        beside_clients: bool = False,
    ) -> None:
        self._beside_clients = beside_clients
        self._route_roles = route_roles
        self._settings = settings
        self._ring = ring
        self._issuers, self._audiences = (
            None if isinstance(value, bool) else as_list(value) or None
            for value in (settings.issuer, settings.audience)
        )
        if self._issuers is not None:
            # Some issuers end their name with a slash, and operators rarely know which.
            self._issuers = [one.rstrip("/") + end for one in self._issuers for end in ("", "/")]
        self._decode = jwt.PyJWT(
            {
                # `_check_audience` does, in whichever claim holds it.
                "verify_aud": False,
                # Issuers write numbers here, and their clocks run ahead.
                "verify_sub": False,
                "verify_jti": False,
                "verify_iat": False,
                # `_identity` checks it, to tell an unusable claim from an expired token.
                "verify_exp": False,
            }
        ).decode
        self._cache: OrderedDict[bytes, Identity] = OrderedDict()
        self._cache_bytes = 0
        self._cached_for = ring.keys

    def remembered(self, authorization: bytes | None) -> Identity | None:
        identity = self._cache.get(authorization or b"")
        if identity and self._cached_for is self._ring.keys and time.time() < identity.expires:
            self._ring.require_usable()
            return identity
        return None

    async def verify(self, authorization: bytes | None) -> Identity:
        token = bearer_token(authorization)
        self._ring.require_usable()
        try:
            header = jwt.get_unverified_header(token.partition(b".")[0] + b"..")
        except (jwt.PyJWTError, RecursionError):
            raise unauthorized(Cause.INVALID_TOKEN, "the token is not a JWT") from None
        algorithm = header.get("alg")
        if algorithm not in self._settings.algorithms:
            raise unauthorized(Cause.INVALID_TOKEN, "the token's algorithm is not accepted")
        keys = await self._ring.candidates(header.get("kid"))
        claims = self._claims(token, [key for key in keys if key.algorithm in (None, algorithm)])
        self._check_audience(claims)
        identity = self._identity(claims)
        assert authorization is not None
        self._remember(authorization, identity)
        return identity

    def _claims(self, token: bytes, keys: list[Key]) -> dict[str, Any]:
        for key in keys:
            try:
                return self._decode(
                    token,
                    key.public,
                    self._settings.algorithms,
                    issuer=self._issuers,
                    leeway=self._settings.leeway_seconds,
                )
            except (jwt.InvalidSignatureError, jwt.InvalidKeyError, TypeError):
                continue
            except (jwt.PyJWTError, ValueError, OverflowError, RecursionError) as error:
                reason = _REASONS.get(type(error), "the token is malformed")
                raise unauthorized(Cause.INVALID_TOKEN, reason) from None
        raise unauthorized(Cause.INVALID_TOKEN, "the token is not signed by a known key")

    def _check_audience(self, claims: dict[str, Any]) -> None:
        if self._audiences is None:
            return
        name = self._settings.audience_claim
        given = read.claim(claims, name)
        if given is None:
            raise unauthorized(Cause.INVALID_TOKEN, f"the token names no audience in {name}")
        if not any(read.text(one) in self._audiences for one in read.items(given)):
            raise unauthorized(Cause.INVALID_TOKEN, "the token is for another audience")

    def _identity(self, claims: dict[str, Any]) -> Identity:
        expires = claims.get("exp")
        if isinstance(expires, bool) or not isinstance(expires, (int, float)):
            raise _unusable("exp")
        if not -math.inf < expires < math.inf:
            raise _unusable("exp")
        if expires <= time.time() - self._settings.leeway_seconds:
            raise unauthorized(Cause.INVALID_TOKEN, _REASONS[jwt.ExpiredSignatureError])
        user = read.user(claims, self._settings)
        if user is None:
            raise _unusable(" or ".join(as_list(self._settings.user_claim)))
        roles = read.roles(claims, self._settings, self._route_roles)
        headers = headers_for(apart_from_clients(user) if self._beside_clients else user, roles)
        if (scope := claims.get("data_scope")) is not None:
            headers.append((b"x-data-scope", _data_scope(scope)))
        return Identity(user, frozenset(roles), headers, expires)

    def _remember(self, authorization: bytes, identity: Identity) -> None:
        cache = self._cache
        if self._cached_for is not self._ring.keys:
            cache.clear()
            self._cache_bytes, self._cached_for = 0, self._ring.keys
        if authorization not in cache:
            cache[authorization] = identity
            self._cache_bytes += len(authorization) + ENTRY_OVERHEAD_BYTES
        while self._cache_bytes > CACHE_BYTES:
            self._cache_bytes -= len(cache.popitem(last=False)[0]) + ENTRY_OVERHEAD_BYTES


def _unusable(claim: str) -> GatewayError:
    return unauthorized(Cause.INVALID_CLAIMS, f"the token's {claim} is missing or unusable")


def _data_scope(scope: object) -> bytes:
    """It narrows what a user may see, so leaving out an odd one could widen that."""
    texts = [text for item in read.items(scope) if (text := read.text(item)) is not None]
    if len(texts) < len(read.items(scope)):
        raise _unusable("data_scope")
    if isinstance(scope, list):
        return joined([text for text in texts if text])
    return encoded(texts[0])
