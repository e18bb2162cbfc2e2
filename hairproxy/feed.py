"""Word of what is happening now, for whoever is listening now, on any instance. Nothing is kept."""

from collections.abc import Callable

Listener = Callable[[bytes], None]


class Feed:
    def __init__(self, send: Callable[[str, bytes], None] | None = None) -> None:
        """`send` takes a message to the other instances, which `deliver` it."""
        self._send = send
        self._listeners: dict[str, dict[Listener, None]] = {}

    def publish(self, topic: str, message: bytes) -> None:
        """A topic has no spaces. One publisher's messages arrive in order."""
        self.deliver(topic, message)
        if self._send is not None:
            self._send(topic, message)

    def deliver(self, topic: str, message: bytes) -> None:
        for listener in list(self._listeners.get(topic, ())):
            listener(message)

    def listen(self, topic: str, listener: Listener) -> None:
        self._listeners.setdefault(topic, {})[listener] = None

    def ignore(self, topic: str, listener: Listener) -> None:
        listeners = self._listeners.get(topic, {})
        listeners.pop(listener, None)
        if not listeners:
            self._listeners.pop(topic, None)
