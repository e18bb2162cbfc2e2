"""Parses the command line, and runs one command."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from hairproxy.auth.clients import new_key
from hairproxy.auth.development import ensure_key_pair, sign_token
from hairproxy.cli import remote
from hairproxy.cli.status import lookup, status
from hairproxy.cli.usage import usage
from hairproxy.config.clientchecks import name_fault
from hairproxy.config.load import json_schema
from hairproxy.config.values import ConfigError, key_digest


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "hairproxy", description="Tools for the gateway. To run it: twistd hairproxy --config FILE"
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: object, text: str, config: bool = True) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=text, description=text)
        sub.set_defaults(run=run, command=name)
        if config:
            sub.add_argument("--config", "-c", type=Path, required=True, metavar="FILE")
        return sub

    sub = command("check", _check, "Validate a config, and print its workers and routes.")
    sub.add_argument("--probe", action="store_true", help="also try what the config points to")
    sub = command("status", status, "Show what is wrong, and the workers and queues.")
    sub.add_argument("--json", action="store_true", help="print the admin API's whole state")
    sub = command("lookup", lookup, "Show what happened to a recent request or job.")
    sub.add_argument("id", help="a request's id, or a job's id or its start")
    sub.add_argument("--json", action="store_true", help="print the admin API's answer")
    sub = command("cancel", remote.cancel, "Cancel an open job, whoever's it is.")
    sub.add_argument("job", help="its id, or the start that lookup and the dashboard show")
    for name, text in (
        ("drain", "Give a worker no new jobs."),
        ("resume", "Give a drained worker jobs again."),
    ):
        sub = command(name, remote.set_drained, text)
        sub.add_argument("worker", help="its URL")
    sub = command("free", remote.free, "Give a worker's stuck slots back to the queue.")
    sub.add_argument("worker", help="its URL")
    sub = command("usage", usage, "Show requests, GPU seconds and images by day, caller and route.")
    sub.add_argument("--from", metavar="DAY", help="as 2027-01-31; default: 30 days before --to")
    sub.add_argument("--to", metavar="DAY", help="the last UTC day; default: today")
    sub.add_argument("--caller", help="only this one")
    sub.add_argument("--csv", action="store_true", help="print it for a spreadsheet")
    command("reload", remote.reload, "Make the running gateway read its config again.")
    command("schema", _schema, "Print the JSON Schema of the config file.", config=False)
    sub = command("key", _key, "Make an API key, and the entry for it in `clients`.", False)
    sub.add_argument("name", help="the client's")
    sub = command("token", _token, "Sign a development token, making a key pair if need be.", False)
    sub.add_argument("--keys", type=Path, default=Path("keys"), metavar="DIR", help="default: keys")
    sub.add_argument("--sub", default="developer", help="the user; default: developer")
    sub.add_argument("--roles", default="", help="comma-separated")
    sub.add_argument("--data-scope")
    sub.add_argument("--issuer")
    sub.add_argument("--audience")
    sub.add_argument("--seconds", type=int, default=3600, help="how long it lasts; default: 3600")
    return parser


def _check(options: argparse.Namespace) -> bool:
    # It loads the whole gateway, which the other commands should not wait for.
    from hairproxy.cli.check import check

    return check(options)


def _schema(options: argparse.Namespace) -> bool:
    print(json.dumps(json_schema(), indent=2))
    return True


def _key(options: argparse.Namespace) -> bool:
    if fault := name_fault(options.name):
        raise ConfigError(f"{options.name!r}: {fault}")
    key = new_key()
    entry = {"clients": {options.name: {"key": {"sha256": key_digest(key.encode()).hex()}}}}
    print("The key, which is not shown again, and what to add to the config:", file=sys.stderr)
    print(key, json.dumps(entry, ensure_ascii=False), sep="\n")
    return True


def _token(options: argparse.Namespace) -> bool:
    public = ensure_key_pair(options.keys)
    claims = {
        "sub": options.sub,
        "roles": [role.strip() for role in options.roles.split(",") if role.strip()],
        "data_scope": options.data_scope,
        "iss": options.issuer,
        "aud": options.audience,
    }
    print(
        f"In the config: {json.dumps({'jwt': {'public_key_file': str(public)}})}", file=sys.stderr
    )
    print(sign_token(options.keys, claims, options.seconds))
    return True


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        return 0 if options.run(options) else 1
    except (ConfigError, OSError) as error:
        print(f"hairproxy: {error}", file=sys.stderr)
        return 1
