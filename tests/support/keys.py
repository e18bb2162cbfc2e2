"""Certificates and tokens."""

import ssl
import time
from collections import defaultdict

import jwt
import trustme
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa

_keys = defaultdict(lambda: rsa.generate_private_key(65537, 2048))


def rsa_key(name="first"):
    return _keys[name]


def public_pem(name="first"):
    return (
        rsa_key(name)
        .public_key()
        .public_bytes(serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo)
    )


def jwk(name="first", **more):
    public = jwt.algorithms.RSAAlgorithm.to_jwk(rsa_key(name).public_key(), as_dict=True)
    return {**public, "kid": name, **more}


def token(key="first", kid=None, **claims):
    """A claim given as None is left out."""
    claims = {"sub": "u1", "exp": int(time.time()) + 3600, **claims}
    claims = {name: value for name, value in claims.items() if value is not None}
    return jwt.encode(claims, rsa_key(key), "RS256", {"kid": kid or key})


def bearer(*arguments, **claims):
    return {"Authorization": f"Bearer {token(*arguments, **claims)}"}


def jwt_settings(folder):
    (folder / "public.pem").write_bytes(public_pem())
    return {"public_key_file": str(folder / "public.pem")}


class Authority:
    """A private CA that issues through an intermediate, so that a chain has to be sent."""

    def __init__(self, folder, name="ca"):
        self._folder, self._root = folder, trustme.CA()
        self._issuer = self._root.create_child_ca()
        self.file = str(folder / f"{name}.pem")
        self._root.cert_pem.write_to_path(self.file)

    def issue(self, name, host="127.0.0.1"):
        """Return the paths of a key and of its full chain."""
        leaf = self._issuer.issue_cert(host)
        key, chain = self._folder / f"{name}.key", self._folder / f"{name}.crt"
        key.write_bytes(leaf.private_key_pem.bytes())
        chain.write_bytes(b"".join(one.bytes() for one in leaf.cert_chain_pems))
        return str(key), str(chain)

    def issue_as_written(self, name, *alt_names):
        """Like `issue`, with any x509 names or none. The common name is always 127.0.0.1."""
        key = ec.generate_private_key(ec.SECP256R1())
        issuer = x509.load_pem_x509_certificate(self._root.cert_pem.bytes())
        draft = x509.CertificateBuilder(
            issuer.subject,
            x509.Name.from_rfc4514_string("CN=127.0.0.1"),
            key.public_key(),
            x509.random_serial_number(),
            issuer.not_valid_before_utc,
            issuer.not_valid_after_utc,
        )
        if alt_names:
            draft = draft.add_extension(x509.SubjectAlternativeName(alt_names), critical=False)
        signer = serialization.load_pem_private_key(self._root.private_key_pem.bytes(), None)
        pem, path = serialization.Encoding.PEM, self._folder / f"{name}.pem"
        path.write_bytes(
            key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
            + draft.sign(signer, hashes.SHA256()).public_bytes(pem)
        )
        return str(path), str(path)

    def endpoint(self, port):
        key, chain = self.issue("gateway")
        return f"ssl:{port}:interface=127.0.0.1:privateKey={key}:certKey={chain}"

    def server_context(self, host="127.0.0.1", ask_client=False):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._issuer.issue_cert(host).configure_cert(context)
        if ask_client:
            context.verify_mode = ssl.CERT_REQUIRED
            self._root.configure_trust(context)
        return context

    def client_context(self):
        return ssl.create_default_context(cafile=self.file)
