"""How one upstream's workers are reached: the agent, and the headers that let the gateway in."""

from hairproxy.config.schema import Upstream
from hairproxy.config.values import Secret
from hairproxy.headers import Header, is_credential
from hairproxy.http.agent import CONNECT_SECONDS, Agent
from hairproxy.http.client import Relay
from hairproxy.http.tls import ClientTls
from hairproxy.runtime import Reactor

PASSWORD_HEADER = b"X-Internal-Token"


class Access:
    def __init__(self, reactor: Reactor, settings: Upstream, trust: ClientTls | None) -> None:
        connect_seconds = min(CONNECT_SECONDS, settings.dispatch.request_timeout_seconds / 2)
        self.settings = settings
        self.agent = Agent(reactor, trust, connect_seconds)
        self.relay = Relay(self.agent)
        self._headers = _encoded(settings.headers)
        self._own_headers = {
            str(one.url): _encoded(settings.headers, one.headers)
            for one in settings.workers
            if one.headers
        }
        # By each worker's URL, the password that it took last.
        self.accepted: dict[str, bytes | None] = {}
        self.sends_own_key = any(map(is_credential, header_names(settings)))
        self.sends_credential = self.sends_own_key or settings.shared_password is not None

    def passwords(self, url: str) -> list[bytes | None]:
        """What to try, beginning with the one that worked last."""
        if (secrets := self.settings.shared_password) is None:
            return [None]
        return [*sorted(secrets.values, key=lambda one: one != self.accepted.get(url))]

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
