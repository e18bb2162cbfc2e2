"""A key pair and tokens for trying the gateway without an identity provider."""

import os
import time
from pathlib import Path

import jwt
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric import rsa


def ensure_key_pair(folder: Path) -> Path:
    """Make private.pem and public.pem unless they exist. Return the public key's path."""
    private, public = folder / "private.pem", folder / "public.pem"
    if not private.exists():
        folder.mkdir(parents=True, exist_ok=True)
        key = rsa.generate_private_key(65537, 2048)
        with open(os.open(private, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(
                key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption())
            )
        public.write_bytes(
            key.public_key().public_bytes(pem.Encoding.PEM, pem.PublicFormat.SubjectPublicKeyInfo)
        )
    return public


def sign_token(folder: Path, claims: dict[str, object], seconds: int) -> str:
    now = int(time.time())
    given = {name: value for name, value in claims.items() if value is not None}
    key = (folder / "private.pem").read_bytes()
    return jwt.encode({**given, "iat": now, "exp": now + seconds}, key, "RS256")
