"""Tables in which one route reaches what another guards."""

import json

from hairproxy.config.values import ConfigError
from hairproxy.gateway.plan import prepare
from tests.support.case import GROW, FolderCase
from tests.support.keys import jwt_settings

W = "http://127.0.0.1:1"
UPSTREAMS = {
    "default": W,
    "twin": {"workers": ["http://127.0.0.1:3", W]},
    "by-name": "http://localhost:1",
    "inner": f"{W}/inner",
    "respelled": f"{W}/%49nner",
    "sibling": f"{W}/inner2",
    "capped": {"workers": [W], "dispatch": {"per_worker_concurrency": 1}},
    "other": "http://127.0.0.1:2",
}


def plain(prefix, **keys):
    return {"prefix": prefix, **keys}


def strips(prefix, **keys):
    return plain(prefix, strip_prefix=True, **keys)


PUB = strips("/pub", public=True)


class TableCase(FolderCase):
    def load(self, *routes, **config):
        path = self.folder / "config.json"
        config = {"upstreams": UPSTREAMS, "jwt": jwt_settings(self.folder), **config}
        path.write_text(json.dumps({**config, "routes": routes}))
        prepare(path)


class Refused(TableCase):
    def assertRefused(self, lax, guarded, *routes, **config):
        for order in (routes, routes[::-1]):
            fault = str(self.assertRaises(ConfigError, self.load, *order, **config))
            self.assertIn(f"{lax} reaches what {guarded} guards", fault)
        return fault

    def test_beside_the_prefix_slash(self):
        fault = self.assertRefused("prefix /pub", "prefix /", plain("/"), PUB)
        self.assertIn("/pub/* and /* are one resource", fault)
        self.assertIn("same `public` and `roles`", fault)

    def test_beside_the_path_slash(self):
        self.assertRefused("prefix /pub", "path /", {"path": "/"}, PUB)

    def test_a_token_in_place_of_a_role(self):
        self.assertRefused("prefix /app", "prefix /", plain("/", roles=["a"]), strips("/app"))

    def test_two_that_strip(self):
        self.assertRefused("prefix /pub", "prefix /app", strips("/app"), PUB)

    def test_one_that_strips_inside_another(self):
        self.assertRefused("prefix /pub", "prefix /pub/admin", strips("/pub/admin"), PUB)

    def test_more_roles_are_laxer(self):
        routes = strips("/a", roles=["x", "y"]), strips("/b", roles=["x"])
        self.assertRefused("prefix /a", "prefix /b", *routes)

    def test_a_guard_that_strips_beside_a_laxer_slash(self):
        self.assertRefused("prefix /", "prefix /app", plain("/", public=True), strips("/app"))

    def test_a_public_sub_path(self):
        for name in ("/", "/b"):
            routes = strips("/a", public=["/login"]), strips(name)
            self.assertRefused("the public path /a/login", f"prefix {name}", *routes)

    def test_any_prefix_of_a_list(self):
        self.assertRefused(
            "prefix /two/", "prefix /", plain("/"), PUB | {"prefix": ["/1", "/two/"]}
        )

    def test_another_name_for_the_worker(self):
        for name in ("twin", "by-name", "capped"):
            self.assertRefused("prefix /pub", "prefix /admin", plain("/admin", upstream=name), PUB)

    def test_a_guard_under_a_base_path(self):
        self.assertRefused("prefix /pub", "path /x", {"path": "/x", "upstream": "inner"}, PUB)

    def test_a_base_path_under_a_guard(self):
        for name in ("inner", "respelled"):
            routes = plain("/inner"), PUB | {"upstream": name}
            self.assertRefused("prefix /pub", "prefix /inner", *routes)

    def test_a_base_path_alone(self):
        routes = plain("/", public=True, upstream="inner"), plain("/inner/admin")
        self.assertRefused("prefix /", "prefix /inner/admin", *routes)

    def test_a_route_in_the_way_that_another_spelling_avoids(self):
        in_the_way = plain("/pub/admin", public=True, upstream="other")
        routes = PUB, in_the_way, plain("/admin", upstream="twin")
        self.assertRefused("prefix /pub", "prefix /admin", *routes)

    def test_the_shorthands_routes(self):
        shorthand = {"workers": [W], "upstreams": {"ui": W}}
        self.assertRefused("prefix /pub", f"path {GROW}", PUB | {"upstream": "ui"}, **shorthand)


class Loaded(TableCase):
    """`load` raises if a table is refused."""

    def test_other_workers(self):
        self.load(plain("/", upstream="other"), PUB)

    def test_base_paths_that_do_not_nest(self):
        self.load(strips("/a", upstream="inner"), PUB | {"upstream": "sibling"})

    def test_equal_guards(self):
        self.load(plain("/", roles=["a", "b"]), strips("/v1", roles=["b", "a"]))

    def test_no_tokens_at_all(self):
        self.load(plain("/"), PUB, jwt=None)

    def test_what_each_request_is_checked_for(self):
        self.load(plain("/admin", roles=["a"]), {"path": "/secret"}, plain("/课程"), PUB)
        self.load(PUB, workers=[W], upstreams={})

    def test_a_routes_own_public_paths(self):
        self.load(strips(["/a", "/b"], public=["/login", "/", "/signup/", "/课程"]))

    def test_a_path_that_is_public_on_both(self):
        self.load(plain("/", public=["/login"]), strips("/a", public=["/login"]))

    def test_a_narrower_route_that_does_not_strip(self):
        self.load({"path": "/grow"}, plain("/docs", public=True), strips("/a", roles=["studio"]))
        self.load(strips("/a", roles=["studio"]), workers=[W], upstreams={})

    def test_a_path_that_a_narrower_route_has_opened(self):
        self.load(plain("/docs", public=True), strips("/a", public=["/docs/x"]), strips("/b"))

    def test_a_base_path_that_puts_the_prefix_back(self):
        self.load(plain("/"), strips("/inner", public=True, upstream="inner"))

    def test_a_guard_in_front_of_the_resource_on_both_ways(self):
        self.load(PUB, plain("/pub/admin", upstream="other"), plain("/admin", upstream="twin"))

    def test_rate_limits_and_caps_belong_to_their_route(self):
        self.load(plain("/", upstream="capped", rate_limit={"per_second": 1}), strips("/control"))
