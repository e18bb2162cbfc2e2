"""A small chat completion, routed by model, beside LiteLLM's proxy and SGLang's router.

hairproxy and LiteLLM check a key, and hairproxy also counts the usage. The router does neither.
Both peers pin their libraries, so install them in an environment of their own, and put it on PATH.
"""

import json
import secrets
import unittest
from functools import partial

import httpx

from bench.rig import ALONE, report
from tests.support.processes import Process, free_port, until
from tests.support.servers import program

PATH = "/v1/chat/completions"
KEY = f"sk-{secrets.token_hex(32)}"
HEADERS = {"Content-Type": "application/json", "Authorization": f"Bearer {KEY}"}
OFFLINE = {"HF_HUB_OFFLINE": "1"}
MODELS = ("small", "large")
ASKED = {"model": "large", "messages": [{"role": "user", "content": "Which fringe suits me? " * 8}]}


def server(rig, model):
    """nginx, with what each of the gateways asks of an OpenAI-style server."""
    message = {"role": "assistant", "content": "A short one. " * 10}
    answer = {"id": "c", "object": "chat.completion", "created": 1, "model": model}
    answer["choices"] = [{"index": 0, "message": message, "finish_reason": "stop"}]
    answer["usage"] = {"prompt_tokens": 50, "completion_tokens": 40, "total_tokens": 90}
    about = {"model_path": model, "served_model_name": model, "is_generation": True}
    replies = {PATH: answer, "/v1/models": {"object": "list", "data": [{"id": model}]}, "/": about}
    return rig.canned_service({path: json.dumps(body) for path, body in replies.items()})


def hairproxy(rig, servers):
    upstream = {"kind": "openai", "workers": [one.url for one in servers]}
    config = {"upstreams": {"default": upstream}, "routes": [{"prefix": "/v1"}]}
    return rig.hairproxy({**config, "clients": {"bench": {"key": KEY}}})


def litellm(rig, servers):
    entries = [
        {"model": f"openai/{name}", "api_base": f"{one.url}/v1", "api_key": "unused"}
        for name, one in zip(MODELS, servers, strict=True)
    ]
    listed = [{"model_name": n, "litellm_params": e} for n, e in zip(MODELS, entries, strict=True)]
    (rig.folder / "litellm.yaml").write_text(json.dumps({"model_list": listed}))
    command = [program("litellm"), "--config", "litellm.yaml", "--host", "127.0.0.1"]
    env = {**OFFLINE, "LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_LOG": "ERROR"}
    env["LITELLM_MASTER_KEY"] = KEY
    port = free_port()
    return Process(
        [*ALONE, *command, "--port", port, "--telemetry", "False"], rig.folder, port, env
    )


def sglang(rig, servers):
    command = [program("sglang-router"), "launch", "--host", "127.0.0.1", "--log-level", "warn"]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
    # To route by model it would download a vocabulary, so it is given only the right server.
    command += ["--policy", "round_robin", "--worker-urls", servers[-1].url]
    port = free_port()
    return Process([*ALONE, *command, "--port", port], rig.folder, port, OFFLINE)


def rate(rig, start, servers):
    with start(rig, servers) as gateway:

        def routed():
            try:
                replies = [
                    rig.http.post(gateway.url + PATH, json=ASKED, headers=HEADERS) for _ in range(4)
                ]
            except httpx.TransportError:
                return False
            return all(one.is_success and one.json()["model"] == "large" for one in replies)

        until(routed, 60, f"{start.__name__} to route by model")
        script = f"wrk.method = 'POST'; wrk.body = '{json.dumps(ASKED)}'"
        return rig.wrk(gateway.url + PATH, 16, script, HEADERS).rate


def chat(rig):
    with server(rig, MODELS[0]) as small, server(rig, MODELS[1]) as large:
        measures = {"hairproxy": partial(rate, rig, hairproxy, [small, large])}
        for name, start, command in (
            ("LiteLLM", litellm, "litellm"),
            ("SGLang", sglang, "sglang-router"),
        ):
            try:
                program(command)
                measures[name] = partial(rate, rig, start, [small, large])
            except unittest.SkipTest as missing:
                print(f"{name} is left out: {missing}")
        return report("chat", rig.interleave(measures), "req/s")


WORKLOADS = [chat]
