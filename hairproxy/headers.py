"""Headers as the gateway holds them: a list in their order, and a dict to look them up in."""

import re
from collections.abc import Iterable

Header = tuple[bytes, bytes]
# Each lower-case name, with its values joined by commas.
Fields = dict[bytes, bytes]

_CREDENTIAL = re.compile(
    rb"(?!idempotency-key$).*(?:auth|cookie|credential|jwt|key|password|secret|session|token)",
    re.IGNORECASE,
)


def tokens(value: bytes) -> list[bytes]:
    """Split a comma-separated header value into its lower-case items."""
    return [token.strip() for token in value.lower().split(b",")]


def fields_of(headers: Iterable[Header]) -> Fields:
    fields: Fields = {}
    for name, value in headers:
        name = name.lower()
        fields[name] = fields[name] + b", " + value if name in fields else value
    return fields


def is_credential(name: bytes) -> bool:
    """Servers make up their own names, such as x-goog-api-key, so this goes by the words."""
    return _CREDENTIAL.match(name) is not None
