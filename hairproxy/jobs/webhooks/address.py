"""Where a webhook may go. The URL is the client's, so no message or log line repeats it."""

import hashlib
import re

from hairproxy.config.schema import Webhooks
from hairproxy.config.values import Url
from hairproxy.errors import Cause, GatewayError
from hairproxy.exchange import Exchange
from hairproxy.jobs import prefer
from hairproxy.jobs.record import Duty, Job

HEADER = b"webhook-url"
MAX_URL_BYTES = 2048

# Narrower than a URL may be, so that no two parsers can disagree about its host.
_URL = re.compile(
    r"(https?://(?:[\w.-]+|\[[0-9a-f:.]+\])(?::\d{1,5})?)((?:[/?][^\0- #\\\x7f-\xff]*)?)",
    re.ASCII | re.IGNORECASE,
)


def check_use(exchange: Exchange, settings: Webhooks | None, makes_jobs: bool) -> None:
    """Raise if a request that has the header would wait for a webhook in vain."""
    wants_job = prefer.parse(exchange).respond_async
    if settings is None:
        if wants_job:
            raise _refusal("this gateway sends no webhooks")
        return
    if not makes_jobs:
        raise _refusal("this route makes no jobs, so it sends no webhooks")
    if not wants_job:
        raise _refusal("it needs Prefer: respond-async beside it")


def asked_for(exchange: Exchange, settings: Webhooks | None) -> str | None:
    """The URL, with its origin in our one spelling and the rest as it was written."""
    given = exchange.fields.get(HEADER)
    if given is None:
        return None
    found = _URL.fullmatch(given.decode("latin-1")) if len(given) <= MAX_URL_BYTES else None
    try:
        url = Url.parse(found[1]).origin + "/" + found[2].removeprefix("/") if found else None
    except ValueError:
        url = None
    if url is None:
        raise _refusal(
            f"expected one http(s) URL of at most {MAX_URL_BYTES} ASCII characters, "
            "with no user name, password or fragment"
        )
    if not is_listed(url, settings):
        raise _refusal("its origin is not one that this gateway sends webhooks to")
    return url


def is_listed(url: str, settings: Webhooks | None) -> bool:
    return settings is not None and any(one.origin == origin_of(url) for one in settings.origins)


def origin_of(url: str) -> str:
    return "/".join(url.split("/", 3)[:3])


def duty_of(job: Job) -> Duty | None:
    """URLs that differ only in their query reach the same code, and so share a lane."""
    if not job.finished or (url := job.webhook_url) is None:
        return None
    return Duty(job.id, origin_of(url), digest(url.partition("?")[0]))


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _refusal(why: str) -> GatewayError:
    return GatewayError(Cause.BAD_REQUEST, f"Webhook-Url: {why}")
