"""TLS contexts for both sides. Making one reads files, so do it off the reactor or at start."""

from pathlib import Path
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from OpenSSL import SSL, crypto
from service_identity import VerificationError
from service_identity.cryptography import verify_certificate_hostname, verify_certificate_ip_address
from twisted.internet.abstract import isIPAddress, isIPv6Address
from twisted.internet.interfaces import (
    IOpenSSLClientConnectionCreator,
    IOpenSSLServerConnectionCreator,
    IProtocolFactory,
)
from twisted.protocols.tls import TLSMemoryBIOFactory, TLSMemoryBIOProtocol
from twisted.python.failure import Failure
from zope.interface import implementer

from hairproxy.config.schema import Tls
from hairproxy.config.values import ConfigError
from hairproxy.http.internals import BulkTls
from hairproxy.runtime import Reactor

# Forward-secret AEAD suites; TLS 1.3 has only such suites.
CIPHERS = b"ECDHE+AESGCM:ECDHE+CHACHA20"


def _read_certificates(path: Path) -> list[x509.Certificate]:
    try:
        return x509.load_pem_x509_certificates(path.read_bytes())
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except ValueError:
        raise ConfigError(f"{path} holds no PEM certificate") from None


def _new_context() -> SSL.Context:
    context = SSL.Context(SSL.TLS_METHOD)
    context.set_min_proto_version(SSL.TLS1_2_VERSION)
    context.set_options(SSL.OP_NO_COMPRESSION | SSL.OP_NO_RENEGOTIATION)
    context.set_mode(SSL.MODE_RELEASE_BUFFERS)
    return context


def _use_identity(context: SSL.Context, key_file: Path, *chain_files: Path) -> None:
    leaf, *chain = dict.fromkeys(one for path in chain_files for one in _read_certificates(path))
    try:
        key: Any = load_pem_private_key(key_file.read_bytes(), None)
    except OSError as error:
        raise ConfigError(f"cannot read {key_file}: {error.strerror}") from None
    except (ValueError, TypeError):
        raise ConfigError(f"{key_file} holds no unencrypted PEM private key") from None
    try:
        context.use_certificate(leaf)
        for certificate in chain:
            context.add_extra_chain_cert(certificate)
        context.use_privatekey(key)
        context.check_privatekey()
    except SSL.Error as error:
        raise ConfigError(f"{key_file} does not work with {chain_files[0]}: {error}") from None


def server_context(key_file: Path, *chain_files: Path) -> SSL.Context:
    context = _new_context()
    context.set_cipher_list(CIPHERS)
    context.set_alpn_select_callback(
        lambda _, offered: b"http/1.1" if b"http/1.1" in offered else SSL.NO_OVERLAPPING_PROTOCOLS
    )
    _use_identity(context, key_file, *chain_files)
    return context


@implementer(IOpenSSLServerConnectionCreator)
class ServerTls:
    """Assigning `context` gives new connections a renewed certificate."""

    def __init__(self, context: SSL.Context) -> None:
        self.context = context

    def serverConnectionForTLS(self, tlsProtocol: TLSMemoryBIOProtocol) -> SSL.Connection:
        return SSL.Connection(self.context)


class ClientTls:
    """Whom to trust and who to be: one context for all the workers of an upstream."""

    def __init__(self, settings: Tls) -> None:
        self._context = _new_context()
        if settings.ca_file:
            _read_certificates(settings.ca_file)
            self._context.load_verify_locations(settings.ca_file)
        else:
            self._context.set_default_verify_paths()
        if certificate := settings.certificate_file:
            _use_identity(self._context, settings.key_file or certificate, certificate)

    def verifying(self, host: str) -> IOpenSSLClientConnectionCreator:
        return _Verifier(self._context, host)


class WrongCertificate(Exception):
    """A certificate that is trusted, but is not known to be for the host that we called."""


@implementer(IOpenSSLClientConnectionCreator)
class _Verifier:
    """Twisted's own lets a certificate pass if the check of its names raises anything unusual."""

    def __init__(self, context: SSL.Context, host: str) -> None:
        self._context = context
        self._is_address = isIPAddress(host) or isIPv6Address(host)
        self._host = host.removesuffix(".")

    def clientConnectionForTLS(self, tlsProtocol: TLSMemoryBIOProtocol) -> SSL.Connection:
        def verify(_: object, certificate: crypto.X509, error: int, depth: int, ok: int) -> bool:
            if ok and depth == 0 and (fault := self._fault(certificate)):
                tlsProtocol.failVerification(Failure(WrongCertificate(fault)))
                return False
            return bool(ok)

        connection = SSL.Connection(self._context)
        connection.set_verify(SSL.VERIFY_PEER, verify)
        if not self._is_address:
            connection.set_tlsext_host_name(self._host.encode("idna"))
        return connection

    def _fault(self, certificate: crypto.X509) -> str | None:
        check = verify_certificate_ip_address if self._is_address else verify_certificate_hostname
        try:
            check(certificate.to_cryptography(), self._host)
        except VerificationError:
            return "the certificate is for another host"
        except Exception as error:
            return f"the certificate's names cannot be checked: {str(error).rstrip('.')[:200]}"
        return None


def wrap(
    reactor: Reactor, creator: Any, is_client: bool, factory: IProtocolFactory
) -> TLSMemoryBIOFactory:
    wrapper = TLSMemoryBIOFactory(creator, is_client, factory, reactor)
    wrapper.protocol = BulkTls
    return wrapper
