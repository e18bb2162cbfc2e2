import json

from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, x25519

from hairproxy.auth.keys import parse_key_set, read_key_file
from hairproxy.config.values import ConfigError
from tests.support.case import FolderCase
from tests.support.keys import jwk, rsa_key


class KeysAndAlgorithms(FolderCase):
    def read(self, key, *algorithms):
        path, public = self.folder / "key.pem", key.public_key()
        path.write_bytes(
            public.public_bytes(pem.Encoding.PEM, pem.PublicFormat.SubjectPublicKeyInfo)
        )
        return read_key_file(path, algorithms)

    def test_a_key_file_must_suit_an_algorithm(self):
        for key, right, wrong in (
            (rsa_key(), "PS384", "ES256"),
            (ec.generate_private_key(ec.SECP256R1()), "ES256", "RS256"),
            (ec.generate_private_key(ec.SECP521R1()), "ES512", "ES256"),
            (ed25519.Ed25519PrivateKey.generate(), "EdDSA", "ES256"),
        ):
            self.assertEqual(len(self.read(key, wrong, right)), 1)
            fault = self.assertRaises(ConfigError, self.read, key, wrong)
            self.assertRegex(str(fault), f"no key for jwt.algorithms \\({wrong}\\).*{right}")

    def test_a_key_that_cannot_sign(self):
        self.assertRaises(ConfigError, self.read, x25519.X25519PrivateKey.generate(), "EdDSA")

    def test_a_key_is_held_to_its_own_alg(self):
        body = json.dumps({"keys": [jwk(alg="RS512")]}).encode()
        fault = self.assertRaises(ValueError, parse_key_set, body, ["RS256"])
        self.assertIn("only for RS512", str(fault))
