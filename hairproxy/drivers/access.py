"""How one upstream's workers are reached: the agent, and the headers that let the gateway in."""

from hairproxy.config.schema import Upstream
from hairproxy.config.values import Secret
from hairproxy.headers import Header, is_credential
from hairproxy.http.agent import CONNECT_SECONDS, Agent
from hairproxy.http.client import Relay
from hairproxy.http.connection import Pins
from hairproxy.http.tls import ClientTls
from hairproxy.runtime import Reactor

PASSWORD_HEADER = b"X-Internal-Token"
LEAST_SILENCE_SECONDS = 10


class Access:
    def __init__(
        self, reactor: Reactor, settings: Upstream, trust: ClientTls | None, pins: Pins
    ) -> None:
        connect_seconds = min(CONNECT_SECONDS, settings.dispatch.request_timeout_seconds / 2)
        # A rented machine may be switched off in mid-job, which closes no connection.
        silence = max(settings.join.ttl_seconds, LEAST_SILENCE_SECONDS) if settings.join else None
        self.settings = settings
        self.agent = Agent(reactor, trust, connect_seconds, pins, silence)
        self.relay = Relay(self.agent)
        self._headers = _encoded(settings.headers)
        self._own_headers = {
            str(one.url): _encoded(settings.headers, one.headers)
            for one in settings.workers
            if one.headers
        }
        # By URL, the workers that last took a password other than the newest.
        self._accepted: dict[str, bytes | None] = {}
        self.sends_own_key = any(map(is_credential, header_names(settings)))
        self.sends_credential = self.sends_own_key or settings.shared_password is not None

    def passwords(self, url: str) -> list[bytes | None]:
        """What to try, beginning with the one that worked last."""
        if (secrets := self.settings.shared_password) is None:
            return [None]
        return [*sorted(secrets.values, key=lambda one: one != self._accepted.get(url))]

    def accepted(self, url: str, password: bytes | None) -> None:
        secrets = self.settings.shared_password
        if secrets is not None and password != secrets.values[0]:
            self._accepted[url] = password
        else:
            self._accepted.pop(url, None)

    def credentials(self, url: str, password: bytes | None) -> list[Header]:
        headers = self._own_headers.get(url, self._headers)
        return headers if password is None else [*headers, (PASSWORD_HEADER, password)]


def header_names(settings: Upstream) -> set[bytes]:
    """Those that are set for the upstream, or for any one of its workers."""
    sets = [settings.headers, *(one.headers for one in settings.workers)]
    return {name.encode() for headers in sets for name in headers}


def _encoded(*sets: dict[str, Secret]) -> list[Header]:
    """Of those with one name, the last counts."""
    named = {name.lower(): (name, one) for headers in sets for name, one in headers.items()}
    return [(name.encode(), one.value.encode()) for name, one in named.values()]


def join(settings: Upstream, worker: str, target: bytes) -> bytes:
    """The URL of an OpenAI-style server is often given with /v1, which its paths have too."""
    if settings.kind == "openai" and target.startswith(b"/v1/"):
        worker = worker.removesuffix("/v1")
    return worker.encode() + target
