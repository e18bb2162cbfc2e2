"""Requests for tests that need no socket."""

from hairproxy.exchange import Exchange, Request
from hairproxy.headers import fields_of


def exchange_for(target=b"/", method=b"POST", headers=(), **about):
    usual = {"id": "r", "peer": "127.0.0.1", "client": "127.0.0.1", "trusted": False}
    usual |= {"scheme": b"http", "host": b"gateway.test", "has_body": False}
    usual |= {"route": "/", "identity": []}
    request = Request(method=method, target=target, headers=list(headers), **usual | about)
    return Exchange(request, fields_of(headers), 0)
