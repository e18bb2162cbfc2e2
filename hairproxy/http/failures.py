"""How a call to a server can fail."""


class CallFailed(Exception):
    pass


class NotConnected(CallFailed):
    """The server has certainly not seen the request."""


class NotListening(NotConnected):
    """The machine is there, and says that nothing listens on the port."""


class NoDescriptors(NotConnected):
    pass


class TimedOut(CallFailed):
    pass


class Cut(CallFailed):
    pass


class Stale(Cut):
    """A reused connection closed at once: the server was probably closing it anyway."""
