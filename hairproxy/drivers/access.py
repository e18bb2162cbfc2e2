"""How one upstream's workers are reached: the agent, and the headers that let the gateway in."""

from hairproxy.config.schema import Upstream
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
        self.headers = [
            (name.encode(), one.value.encode()) for name, one in settings.headers.items()
        ]
        # By each worker's URL, the password that it took last.
        self.accepted: dict[str, bytes | None] = {}
        self.sends_own_key = any(is_credential(name) for name, _ in self.headers)
        self.sends_credential = self.sends_own_key or settings.shared_password is not None

    def passwords(self, url: str) -> list[bytes | None]:
        """What to try, beginning with the one that worked last."""
        if (secrets := self.settings.shared_password) is None:
            return [None]
        return [*sorted(secrets.values, key=lambda one: one != self.accepted.get(url))]

    def credentials(self, password: bytes | None) -> list[Header]:
        return self.headers if password is None else [*self.headers, (PASSWORD_HEADER, password)]
