"""The commands that call a running gateway's admin API, which they find from its config."""

import argparse
import http.client
import json
import socket
import ssl
from pathlib import Path
from typing import Any

from hairproxy.config.load import load_admin
from hairproxy.config.values import ConfigError
from hairproxy.http.endpoints import Endpoint, parse_endpoint

TIMEOUT_SECONDS = 30


def set_drained(options: argparse.Namespace) -> bool:
    answer = call(options.config, "POST", f"/api/{options.command}", {"worker": options.worker})
    print(answer["worker"], "takes no new jobs" if answer["drained"] else "takes jobs again")
    return True


def free(options: argparse.Namespace) -> bool:
    answer = call(options.config, "POST", "/api/free", {"worker": options.worker})
    print(f"{answer['worker']}: stuck slots freed: {answer['freed']}")
    return True


def cancel(options: argparse.Namespace) -> bool:
    answer = call(options.config, "POST", "/api/cancel", {"job": options.job})
    print(f"job {answer['job']} is cancelled")
    return True


def reload(options: argparse.Namespace) -> bool:
    call(options.config, "POST", "/api/reload")
    print("reloaded")
    return True


def call(config: Path, method: str, path: str, body: object = None) -> Any:
    admin = load_admin(config)
    connection = http.client.HTTPConnection("localhost")
    try:
        connection.sock = _connect(parse_endpoint(admin.listen.value))
        headers = {"Authorization": f"Bearer {admin.token.value}".encode()}
        connection.request(method, path, json.dumps(body) if body else None, headers)
        response = connection.getresponse()
        answer = json.load(response)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise ConfigError(f"cannot reach the admin API at {admin.listen.value}: {error}") from None
    finally:
        connection.close()
    if response.status != 200:
        raise ConfigError(answer.get("error", {}).get("message", f"it answers {response.status}"))
    return answer


def _connect(endpoint: Endpoint) -> socket.socket:
    options = endpoint.options
    if endpoint.kind == "systemd":
        raise OSError("the config does not give the address of a systemd socket")
    if endpoint.kind == "unix":
        connected = socket.socket(socket.AF_UNIX)
        connected.settimeout(TIMEOUT_SECONDS)
        connected.connect(options["address"])
        return connected
    host = options.get("interface", "")
    host = "localhost" if host in ("", "0.0.0.0", "::") else host
    connected = socket.create_connection((host, int(options["port"])), TIMEOUT_SECONDS)
    if not endpoint.secure:
        return connected
    # The listener is known by the very certificate that the config gives it, not by a name.
    context = ssl.create_default_context(cafile=endpoint.certificate_files[0])
    context.verify_flags = ssl.VERIFY_X509_PARTIAL_CHAIN
    context.check_hostname = False
    return context.wrap_socket(connected)
