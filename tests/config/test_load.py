import json
import os
import re
from unittest import mock

import jsonschema

from hairproxy.config import checks
from hairproxy.config.load import WORKER_PATHS, json_schema, load, parse
from hairproxy.config.values import ConfigError
from hairproxy.gateway.plan import prepare
from tests.support.case import FolderCase
from tests.support.processes import ROOT

W = "http://127.0.0.1:1"
POOL = {"workers": [W]}
EXAMPLES = [*ROOT.glob("etc/*.example.json"), *ROOT.glob("etc/servers/*.json")]


def route(**keys):
    return {**POOL, "routes": [{"path": "/a", **keys}]}


def comfyui(upstream=(), **keys):
    upstreams = {"comfy": {**POOL, "kind": "comfyui", **dict(upstream)}}
    return {"upstreams": upstreams, "routes": [{"upstream": "comfy", **keys}]}


def webhooks(**keys):
    return {**POOL, "jobs": {"webhooks": {"origins": [W], "secret": "whsec_a2V5", **keys}}}


FLOW = {"file": "flow.json"}
FAULTS = [
    (route(workflow=FLOW), 'routes[0].workflow: needs "kind": "comfyui" on the upstream default'),
    (comfyui(path="/a"), "routes[0].path: needs `workflow`"),
    (comfyui(prefix="/a", workflow=FLOW), "routes[0].prefix: a workflow is one endpoint"),
    (comfyui(prefix="/a", offload="suffix"), "routes[0].offload: ComfyUI's outputs are always"),
    (comfyui(path="/a", workflow=FLOW, websocket=True), "routes[0].websocket:"),
    (comfyui(path="/a", workflow={**FLOW, "input": {}}), "did you mean inputs?"),
    (comfyui({"dispatch": {"per_worker_concurrency": 2}}, prefix="/"), "1 prompt at a time"),
    (comfyui({"dispatch": {"per_worker_concurrency": None}}, prefix="/"), "1 prompt at a time"),
    (webhooks(origins=[f"{W}/hook"]), "jobs.webhooks.origins[0]: expected an origin with no path"),
    (webhooks(secret=["whsec_a2V5", "whsec_s3cret!"]), "jobs.webhooks.secret: expected whsec_"),
    (webhooks(secret="whsec_"), "jobs.webhooks.secret: expected whsec_"),
    (webhooks(tls={"key_file": "k"}), "jobs.webhooks.tls.key_file: needs certificate_file"),
    ({}, "there is nothing to serve"),
    ({"workers": []}, "workers: expected a list that is not empty"),
    ({"workers": [W, " HTTP://127.0.0.1:1/"]}, f"workers[1]: {W} is listed twice"),
    ({"workers": ["127.0.0.1:1"]}, "workers[0]: expected a URL that starts with http://"),
    ({"workers": ["http://u:s3cret@127.0.0.1"]}, "must not hold a user name or password"),
    ({"workers": ["http://127.0.0.1:99999"]}, "workers[0]: port out of range"),
    ({**POOL, "wokers": 1}, "wokers: unknown key; did you mean workers?"),
    ({**POOL, "dispatch": {"max_retries": "1"}}, "dispatch.max_retries: expected `int`, got `str`"),
    (
        {**POOL, "dispatch": {"per_worker_concurrency": 0}},
        "dispatch.per_worker_concurrency: expected",
    ),
    ({**POOL, "shared_password": "s3cret\nx"}, "shared_password: the secret holds a line break"),
    ({**POOL, "shared_password": {"env": "NOT_SET_HERE"}}, "NOT_SET_HERE is not set"),
    ({**POOL, "shared_password": {"file": "none"}}, "shared_password: cannot read none"),
    (
        {**POOL, "upstreams": {"a": {**POOL, "breaker": {"grup": "g"}}}},
        "upstreams.a.breaker.grup: unknown key; did you mean group?",
    ),
    ({**POOL, "upstreams": {"a": {}}}, "upstreams.a.workers: needs at least one"),
    ({**POOL, "upstreams": {"default": W}}, "upstreams.default:"),
    ({"upstreams": {"a": W}, "shared_password": "s3cret"}, "shared_password: needs `workers`"),
    ({**POOL, "admin": {"listen": "tcp:1"}}, "admin.token: is required"),
    ({**POOL, "admin": {"listen": "tcp:8080", "token": "s3cret"}}, "admin.listen: must not be"),
    ({**POOL, "listen": "8080"}, "listen: 8080: expected an endpoint"),
    ({**POOL, "listen": "tcp:http"}, "port must be a number"),
    ({**POOL, "listen": "tcp:1:iface=x"}, "unknown option iface"),
    ({**POOL, "cors": {"origins": ["*"], "credentials": True}}, "cannot be used with credentials"),
    ({**POOL, "cors": {"origins": ["app.example"]}}, "cors.origins[0]:"),
    ({**POOL, "jwt": {}}, "jwt: needs either"),
    ({**POOL, "jwt": {"jwks_url": "https://127.0.0.1/k", "issuer": "i"}}, "jwt.audience: give it"),
    ({**POOL, "jwt": {"jwks_url": W, "algorithms": ["HS256"]}}, "jwt.algorithms[0]:"),
    ({**POOL, "jwt": {"public_key_file": __file__}}, "holds no PEM public key"),
    ({**POOL, "trusted_proxies": ["nginx"]}, "trusted_proxies[0]:"),
    ({**POOL, "headers": {"Authorization: s3cret": "x"}}, "headers.Authorization: a name has"),
    ({**POOL, "headers": {"Content-Length": "1"}}, "the gateway sets this itself"),
    ({**POOL, "headers": {"a": "s3cret", "A": "s3cret"}}, "headers.A: the name is repeated"),
    ({**POOL, "headers": {"A": "s3cret\r\nB: 1"}}, "the secret holds a line break"),
    ({**POOL, "reuse_port": True}, "reuse_port: needs `redis`"),
    ({**POOL, "redis": "http://:s3cret@127.0.0.1"}, "redis: expected redis://"),
    ({**POOL, "redis": "redis://:s3cret@127.0.0.1:port"}, "redis: expected redis://"),
    ({"workers": ["https://127.0.0.1"], "tls": {"ca_file": __file__}}, "holds no PEM certificate"),
    (route(upstream="x"), "routes[0].upstream: there is no upstream named x"),
    (route(prefix="/b"), "either `path` or `prefix`"),
    (route(path="/a/*"), "routes[0].path: '/a/*' must start with /"),
    (route(path=["/a", "/a"]), "already has /a"),
    (route(roles=["admin"]), "routes[0].roles: needs `jwt`"),
    (route(token_in_query=True), "routes[0].token_in_query: needs `jwt`"),
    (route(public=["/b"]), "needs `prefix`"),
    (route(offload="dalle"), "routes[0].offload:"),
    (route(offload=[{"path": "a..b"}]), "routes[0].offload[0].path: expected keys"),
    (route(offload=[{"path": "a[]", "rename": "b"}]), "must end in a key"),
    (route(offload=[{"path": "*_b64", "rename": "url"}]), "must start with *"),
    (route(offload=[{"path": "a", "renam": "b"}]), "did you mean rename?"),
]


class Loading(FolderCase):
    def save(self, content):
        path = self.folder / "config.json"
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return path

    def fault(self, content):
        return str(self.assertRaises(ConfigError, prepare, self.save(content)))

    def test_each_fault_is_named_and_shows_no_secret(self):
        for content, message in [
            *FAULTS,
            (b'{\n "workers": [1,]}', "line 2, column 1"),
            (b'{"dispatch": {"a": 1, "a": 2}}', "dispatch.a: the key is repeated"),
            (b'{"max_body_bytes": NaN}', "NaN is not a JSON number"),
            ('{\n"static_dir": "é"}'.encode("cp1252"), "line 2: not UTF-8"),
            (b'{"a": 1,\n}', "comma"),
            (b"{ // why\n}", "line 1, column 3: JSON has no comments"),
            (b"\n", "the file is empty"),
            (b"[]", "must hold one JSON object"),
        ]:
            self.assertIn(message, self.fault(content))
            self.assertNotIn("s3cret", self.fault(content))

    def test_a_missing_extra_says_what_to_install(self):
        with mock.patch.object(checks, "find_spec", lambda module: None):
            fault = self.fault(
                {**POOL, "redis": "redis://127.0.0.1", "images": {"s3": {"bucket": "b"}}}
            )
        self.assertEqual(re.findall(r"hairproxy\[(\w+)\]", fault), ["redis", "s3"])

    def test_an_audience_claim_without_an_audience_is_warned_of(self):
        config = parse({**POOL, "jwt": {"jwks_url": W, "audience_claim": "client_id"}})
        self.assertIn("audience_claim is not checked", next(checks.warnings(config)))

    def test_whole_numbers_may_be_written_with_a_point(self):
        config = load(self.save(b'{"workers": ["%b"], "max_body_bytes": 1.5e7}' % W.encode()))
        self.assertEqual(repr(config.max_body_bytes), "15000000")

    def test_the_shorthand(self):
        config = parse(route(path=WORKER_PATHS[0], priority=2))
        upstream = config.upstreams["default"]
        self.assertEqual(
            (upstream.capped, upstream.required, upstream.breaker_settings), (True, True, None)
        )
        self.assertEqual((upstream.health_check.interval_seconds, config.metrics), (8, False))
        seen = [(one.path, one.offload, one.max_body_bytes) for one in config.routes]
        rest = [(path, "suffix", 64 << 20) for path in WORKER_PATHS[1:]]
        self.assertEqual(seen, [(WORKER_PATHS[0], None, None), *rest])
        self.assertEqual(parse({**POOL, "max_body_bytes": 5}).routes[0].max_body_bytes, 5)

    def test_named_upstreams_have_their_own_defaults(self):
        capped = {**POOL, "dispatch": {"per_worker_concurrency": 2}}
        config = parse(
            {**POOL, "shared_password": "pw", "upstreams": {"plain": W, "capped": capped}}
        )
        for name, wanted in (
            ("plain", (60, False, "cancel", True)),
            ("capped", (120, True, "finish", False)),
        ):
            upstream = config.upstreams[name]
            dispatch = upstream.dispatch
            seen = (
                dispatch.request_timeout_seconds,
                dispatch.retry_on_failure,
                dispatch.on_disconnect,
            )
            self.assertEqual((*seen, bool(upstream.breaker_settings)), wanted)
            self.assertEqual((upstream.shared_password, upstream.health_check), (None, None))

    def test_a_comfyui_upstream_has_its_own_defaults(self):
        upstream = parse(comfyui({"health_check": {"interval_seconds": 1}}, prefix="/")).upstreams
        check, dispatch = upstream["comfy"].health_check, upstream["comfy"].dispatch
        self.assertEqual((check.path, check.interval_seconds), ("/system_stats", 1))
        self.assertEqual((dispatch.per_worker_concurrency, dispatch.on_disconnect), (1, "cancel"))

    def test_comfyui_routes_have_room_for_a_photo_unless_a_limit_is_given(self):
        for top, own, wanted in ((None, None, 64 << 20), (5, None, 5), (5, 0, 0)):
            written = comfyui(path="/a", workflow=FLOW, max_body_bytes=own)
            written |= {"max_body_bytes": top} if top else {}
            self.assertEqual(parse(written).routes[0].max_body_bytes, wanted)

    def test_comfyuis_own_api_strips_its_prefix_and_turns_jobs_on(self):
        config = parse(comfyui(prefix="/comfy"))
        self.assertTrue(config.routes[0].strip_prefix and config.jobs)
        self.assertIsNone(parse(comfyui(path="/a", workflow=FLOW)).jobs)

    def test_a_webhook_secret_needs_neither_its_prefix_nor_padding(self):
        config = parse(webhooks(secret=["whsec_a2V5cw==", "a2V5cw"]))
        self.assertEqual(config.jobs.webhooks.keys, [b"keys", b"keys"])

    def test_secrets_from_files_and_the_environment(self):
        (self.folder / "pw").write_bytes(b"\xef\xbb\xbffrom-file\r\n")
        with mock.patch.dict(os.environ, A_PASSWORD="from-env"):
            given = [{"env": "A_PASSWORD"}, {"file": str(self.folder / "pw")}]
            config = parse({**POOL, "shared_password": given})
        self.assertEqual(
            config.upstreams["default"].shared_password.values, (b"from-env", b"from-file")
        )
        self.assertNotIn("from-", repr(config))

    def test_examples_load_the_same_however_they_are_saved(self):
        for example in EXAMPLES:
            text, clean = example.read_text(), load(example)
            sloppy = re.sub(r'"(http://[\d.:]+)"', r'" \1/ "', text).replace("\n", "\r\n")
            for encoding in ("utf-8", "utf-8-sig", "utf-16"):
                self.assertEqual(load(self.save(sloppy.encode(encoding))), clean)
            hosts = {one.host for upstream in clean.upstreams.values() for one in upstream.urls}
            self.assertEqual(hosts, {"127.0.0.1"})
        self.assertIn("placeholder", next(checks.warnings(load(ROOT / "etc/config.example.json"))))


class Reference(FolderCase):
    def test_the_published_schema_is_current_and_accepts_the_examples(self):
        def in_order(node):  # Releases of msgspec list a union's members differently.
            return {**node, "anyOf": sorted(node["anyOf"], key=str)} if "anyOf" in node else node

        published = json.loads((ROOT / "etc/config.schema.json").read_text(), object_hook=in_order)
        current = json.loads(json.dumps(json_schema()), object_hook=in_order)
        self.assertEqual(published, current, "run `make schema`")
        for example in EXAMPLES:
            jsonschema.validate(json.loads(example.read_text()), published)
        self.assertRaises(
            jsonschema.ValidationError, jsonschema.validate, {"wokers": []}, published
        )

    def test_the_reference_lists_every_key_with_its_default(self):
        page = (ROOT / "docs/configuration.md").read_text()
        tables = dict(re.findall(r"<!-- (\w+) -->\n\n((?:\|.*\n)+)", page))
        types = json_schema()["$defs"]
        types["WorkerEntry"] = types["WorkerEntry"]["anyOf"][-1]
        self.assertEqual(set(tables), set(types))
        for name, table in tables.items():
            rows = dict(re.findall(r"^\| `(\S+)` \|(.*?)\|", table, re.MULTILINE))
            self.assertEqual(set(rows), set(types[name]["properties"]), name)
            for key, about in types[name]["properties"].items():
                if isinstance(default := about.get("default"), (int, float, str)):
                    self.assertIn(f"`{json.dumps(default)}`", rows[key], f"{name}.{key}")
