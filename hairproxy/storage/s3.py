"""Sets up the S3 client, and puts its errors into words that are safe to log."""

import ipaddress
import os
import re
from datetime import timedelta
from typing import Any

from obstore.exceptions import BaseError
from obstore.store import S3Store

from hairproxy.config.schema import S3
from hairproxy.config.values import BaseUrl, ConfigError

ENDPOINT_VARIABLES = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
YES = ("1", "true", "on", "yes", "y")


def client(settings: S3, prefix: str) -> S3Store:
    """The client starts from the AWS_* variables, so each setting must overrule all its rivals."""
    try:
        return S3Store(
            settings.bucket,
            prefix=prefix,
            client_options={"allow_http": True, "connect_timeout": "3s", "timeout": "30s"},
            retry_config={"max_retries": 2, "retry_timeout": timedelta(seconds=5)},
            # We delete one object at a time, and not every store has the bulk call.
            disable_bulk_delete=True,
            **_place(settings),
            **_credentials(settings),
        )
    except (BaseError, ValueError) as error:
        raise ConfigError(f"images.s3: {describe(error)}") from None


def _place(settings: S3) -> dict[str, Any]:
    virtual = settings.addressing == "virtual"
    if settings.addressing is None:
        virtual = os.environ.get("AWS_VIRTUAL_HOSTED_STYLE_REQUEST", "").lower() in YES
    options: dict[str, Any] = {"region": settings.region} if settings.region else {}
    if endpoint := settings.endpoint or _ambient_endpoint():
        if virtual and not endpoint.host.startswith(f"{settings.bucket.lower()}."):
            # An IP address has no room for a bucket's name.
            if virtual := not _is_ip_address(endpoint.host):
                endpoint = BaseUrl.parse(str(endpoint).replace("://", f"://{settings.bucket}.", 1))
        options["aws_endpoint_url_s3"] = str(endpoint)  # It wins over the key `endpoint`.
    if settings.endpoint:
        options["s3_express"] = False  # It would open its sessions at AWS.
    return options | {"virtual_hosted_style_request": virtual}


def _ambient_endpoint() -> BaseUrl | None:
    for name in ENDPOINT_VARIABLES:
        if written := os.environ.get(name):
            try:
                return BaseUrl.parse(written)
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None
    return None


def _is_ip_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def _credentials(settings: S3) -> dict[str, Any]:
    if not (settings.access_key and settings.secret_key):
        return {}
    credential = {
        "access_key_id": settings.access_key.value,
        "secret_access_key": settings.secret_key.value,
        "expires_at": None,
    }
    # Keys that are given as options would be joined by the environment's session token.
    return {"credential_provider": lambda: credential, "skip_signature": False}


def describe(error: Exception) -> str:
    """The client's own text is unfit to log.

    It holds the file's name, which is all it takes to fetch an image, and the server's whole
    answer, which may repeat the key and the session token.
    """
    text = str(error)
    summary = text.partition("\n")[0]
    request = re.search(r"Error performing ([A-Z]+) \S+ .*? - (.*)", summary)
    if request is None:
        return summary.partition("<")[0][:200]
    method, outcome = request.groups()
    code = re.search(r"<Code>\s*([\w.]{1,64})\s*</Code>", text)
    name = code[1] if code else None
    if status := re.search(r"status code: (\d+) ([\w ]*)", outcome):
        return f"{method} got {status[1]} {name or status[2]}"
    # Only the dump below the summary tells a refused connection from a bad certificate.
    cause = re.search(r'message: "([^"]*)"|\b(TimedOut|InvalidCertificate|dns error)\b', text)
    reason = name or (cause and (cause[1] or cause[2])) or outcome.partition("<")[0][:200]
    return f"{method} failed: {reason}"
