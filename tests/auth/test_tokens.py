import base64
import hmac
import json
import time

import jwt
from cryptography.hazmat.primitives.asymmetric import ec, ed25519
from twisted.internet.task import Clock
from twisted.trial.unittest import SynchronousTestCase

from hairproxy.auth import tokens
from hairproxy.auth.keys import KeyRing, parse_key_set
from hairproxy.config.schema import Jwt
from hairproxy.config.values import Url
from hairproxy.errors import GatewayError
from tests.support.keys import jwk, public_pem, rsa_key, token

CLAIMS = {"sub": "u1", "exp": 1 << 40}


def segment(value):
    data = value if isinstance(value, bytes) else json.dumps(value).encode()
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


class TokenCase(SynchronousTestCase):
    def trusting(self, *keys, route_roles=(), **settings):
        settings = Jwt(jwks_url=Url.parse("http://127.0.0.1:1"), **settings)
        ring = KeyRing(Clock())
        ring.configure(
            settings,
            None,
            parse_key_set(json.dumps({"keys": keys or [jwk()]}).encode(), settings.algorithms),
        )
        self.verifier = tokens.Verifier(settings, ring, route_roles)

    def identity(self, text):
        return self.successResultOf(self.verifier.verify(f"Bearer {text}".encode()))

    def refusal(self, text):
        failure = self.failureResultOf(
            self.verifier.verify(f"Bearer {text}".encode()), GatewayError
        )
        return failure.value.cause.code


class Tokens(TokenCase):
    def test_forgeries(self):
        self.trusting(issuer="i", audience="a")
        claims = {**CLAIMS, "iss": "i", "aud": "a"}
        as_hmac = f"{segment({'alg': 'HS256', 'kid': 'first'})}.{segment(claims)}"
        for text in (
            "nonsense",
            "a.b.c",
            f"{segment([])}.{segment(claims)}.",
            f"{segment({'alg': 'none'})}.{segment(claims)}.",
            f"{segment({'alg': ['RS256']})}.{segment(claims)}.",
            f"{as_hmac}.{segment(hmac.digest(public_pem(), as_hmac.encode(), 'sha256'))}",
            jwt.encode(claims, rsa_key("second"), "RS256", {"jwk": jwk("second")}),
            jwt.encode(claims, rsa_key(), "RS512"),
            token("second", "first", **claims),
            token(**{**claims, "exp": time.time() - 31}),
            token(**claims, nbf=time.time() + 60),
            token(**{**claims, "iss": "other"}),
            token(**{**claims, "aud": "other"}),
            token(iss="i"),
        ):
            self.assertEqual(self.refusal(text), "GW_INVALID_TOKEN", text)
        self.assertEqual(self.identity(token(iss="i", aud=["x", "a"])).user, "u1")

    def test_unusable_claims(self):
        self.trusting()
        for claims in (
            {"sub": None},
            {"sub": ""},
            {"sub": ["a"]},
            {"sub": "\ud800"},
            {"exp": None},
            {"exp": "soon"},
            {"exp": float("inf")},
            {"data_scope": {"a": 1}},
            {"data_scope": ["a", None]},
        ):
            self.assertEqual(self.refusal(token(**claims)), "GW_INVALID_CLAIMS", claims)

    def test_claims_as_issuers_write_them(self):
        self.trusting()
        late = {"exp": time.time() - 5, "iat": time.time() + 999, "aud": "account", "jti": 1}
        identity = self.identity(token(sub=42, roles="one", data_scope=[1, "a,b"], **late))
        self.assertEqual([value for _, value in identity.headers], [b"42", b"one", b"1,a%2Cb"])
        for name, claims in (
            ("realm_access.roles", {"realm_access": {"roles": ["r"]}}),
            ("https://app.example/roles", {"https://app.example/roles": ["r"]}),
        ):
            self.trusting(roles_claim=name)
            self.assertEqual(self.identity(token(**claims)).roles, {"r"})

    def test_key_sets_as_issuers_write_them(self):
        modulus = rsa_key().public_key().public_numbers().n.to_bytes(257)
        others = [
            jwk("second", kid="first", use="enc"),
            {"kty": "oct", "k": "AA"},
            {"kty": "RSA"},
            7,
        ]
        for key in (
            jwk(alg="RS256", use="sig", x5c=["ignored"], issuer="x"),
            jwk(n=base64.b64encode(modulus).decode()),
            jwk(kid=None, alg="RSA"),
        ):
            self.trusting(*others, key)
            self.assertEqual(self.identity(token()).user, "u1")
            self.assertEqual(self.identity(jwt.encode(CLAIMS, rsa_key(), "RS256")).user, "u1")
            self.assertEqual(self.refusal(token("second", "first")), "GW_INVALID_TOKEN")
        self.assertRaises(ValueError, self.trusting, *others)

    def test_other_algorithms(self):
        keys = {
            "ES256": ec.generate_private_key(ec.SECP256R1()),
            "EdDSA": ed25519.Ed25519PrivateKey.generate(),
        }
        public = [
            jwt.get_algorithm_by_name(name).to_jwk(key.public_key(), True)
            for name, key in keys.items()
        ]
        self.trusting(jwk(), *public, algorithms=list(keys))
        for name, key in keys.items():
            self.assertEqual(self.identity(jwt.encode(CLAIMS, key, name)).user, "u1")
        self.assertEqual(self.refusal(token()), "GW_INVALID_TOKEN")

    def test_the_cache_is_bounded_and_ends_at_exp(self):
        self.patch(tokens, "CACHE_BYTES", 4000)
        self.trusting()
        texts = [token(sub=name) for name in "abc"] + [token(exp=time.time() - 1)]
        for text in texts:
            self.identity(text)
        kept = [self.verifier.remembered(f"Bearer {text}".encode()) is not None for text in texts]
        self.assertEqual(kept, [False, False, True, False])
