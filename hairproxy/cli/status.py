"""`hairproxy status` and `hairproxy lookup`: what the dashboard shows, as text."""

import argparse
import json
import sys
from collections.abc import Iterator
from typing import Any

from hairproxy.cli.remote import call
from hairproxy.cli.text import printable

_LEVELS = {"bad": "FAULT", "warn": "WARNING"}


def status(options: argparse.Namespace) -> bool:
    state = call(options.config, "GET", "/api/state")
    print(json.dumps(state, indent=2) if options.json else "\n".join(map(printable, _lines(state))))
    return True


def _lines(state: dict[str, Any]) -> Iterator[str]:
    for one in state["problems"]:
        yield ": ".join(filter(None, [_LEVELS[one["level"]], one["upstream"], one["text"]]))
    if not state["problems"]:
        yield "No problem found."
    for upstream in state["upstreams"]:
        yield from _upstream(upstream)
    for row in state["waiting"]:
        who = " at ".join(filter(None, [row["caller"], row["address"]]))
        held = f"; held: {row['reason']}" if row["reason"] else ""
        oldest = f"the oldest for {row['oldest_seconds']} s"
        yield f"caller {who}: {row['count']} waiting, {oldest}{held}"
    for name, breaker in state["breakers"].items():
        yield f"breaker {name}: {breaker}"
    storage = state["storage"]
    yield f"images: {storage['images']}, {storage['used_bytes'] / 1e6:.1f} MB"
    if storage["trouble"]:
        yield f"image store: {storage['trouble']}"
    if state["redis"]:
        yield f"redis: {state['redis']}; instances: {state['instances']}"


def _upstream(upstream: dict[str, Any]) -> Iterator[str]:
    yield f"upstream {upstream['name']}: {upstream['queue_length']} waiting"
    for worker in upstream["workers"]:
        jobs = [f"{job['request_id']} for {job['age_seconds']} s" for job in worker["jobs"]]
        notes = "; ".join(filter(None, [worker["reason"], *jobs]))
        yield f"  {worker['url']}  {worker['condition']}  {notes}".rstrip()
    if upstream["verdict"]["level"] not in _LEVELS:
        yield f"  {upstream['verdict']['text']}"
    yield from (f"  {text}" for text in (upstream["gpu_time"] or {}).get("advice", ()))


def lookup(options: argparse.Namespace) -> bool:
    answer = call(options.config, "POST", "/api/lookup", {"id": options.id})
    if options.json:
        print(json.dumps(answer, indent=2))
    elif answer["found"]:
        print("\n\n".join(map(_described, answer["found"])))
    if not answer["complete"]:
        print("hairproxy: not every instance could be asked", file=sys.stderr)
    if not answer["found"]:
        print("hairproxy: no recent request or job has that id", file=sys.stderr)
    return bool(answer["found"])


def _described(found: dict[str, Any]) -> str:
    known = ((name, value) for name, value in found.items() if value is not None)
    return "\n".join(printable(f"{name:<15}{value}") for name, value in known)
