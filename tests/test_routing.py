import posixpath
import re
from urllib.parse import unquote

from hypothesis import given
from hypothesis import strategies as st
from twisted.trial.unittest import SynchronousTestCase

from hairproxy.config.load import parse
from hairproxy.errors import GatewayError
from hairproxy.routing import RouteTable
from tests.support.properties import SEEDED

ROUTES = [
    {"prefix": "/", "public": True},
    {"prefix": "/user", "public": ["/login", "/admin/open"]},
    {"prefix": "/user/admin", "roles": ["admin"]},
    {"path": "/secret"},
    {"prefix": "/stripped", "strip_prefix": True, "public": True},
    {"prefix": "/课程"},
    {"prefix": "/user/elsewhere", "upstream": "other"},
    {"path": "/costly", "public": True, "rate_limit": {"per_second": 1}},
]
UPSTREAMS = {"default": "http://127.0.0.1:1", "other": "http://127.0.0.1:2"}
TABLE = RouteTable(
    parse({"upstreams": UPSTREAMS, "routes": ROUTES, "jwt": {"public_key_file": "unread"}}),
    lambda route, stripped: None,
)


def decide(path):
    try:
        match = TABLE.resolve(path)
    except GatewayError as error:
        return error.cause.status
    return "admin" if match.guard.roles else "token" if match.guard.token else "open"


def check_no_bypass(path):
    """However a lenient server reads the path, it reaches no more than its guard allows."""
    decision = decide(path)
    if isinstance(decision, int):
        return
    text = path.decode("latin-1")
    for read in (unquote(text), unquote(re.sub(";[^/]*", "", text)), unquote(unquote(text))):
        for slashed in (read, re.sub(";[^/]*", "", read.replace("\\", "/"))):
            seen = posixpath.normpath("/" + slashed.lstrip("/")).lower() + "/"
            if seen.startswith("/user/admin/"):
                assert decision == "admin", (path, seen)
            elif seen == "/secret/" or (seen.startswith("/user/") and seen != "/user/login/"):
                assert decision != "open", (path, seen)


PIECES = [
    "/",
    "/",
    "/",
    "user",
    "USER",
    "admin",
    "%61dmin",
    "login",
    "secret",
    ".",
    "..",
    "%2e",
    "%2F",
    "%252F",
    "%5C",
    "\\",
    ";x",
    ";",
    "%3B",
    "x",
    "%",
]


class Routing(SynchronousTestCase):
    def test_decisions(self):
        for wanted, paths in {
            "open": "/ /users /user/login /secret/x /a%2Fb //a /a;b /A /a..b/.c /%ff /costly",
            "token": "/user /user/ /user/login/ /user/LOGIN /user/a%2Fb /secret "
            "/%E8%AF%BE%E7%A8%8B/x",
            "admin": "/user/admin /user/admin/open /user/admin//x",
            400: "/a/../b /a/. /%2e%2E/a /a/..;/b /a\\..\\b //user /User /user;x /%75ser "
            "/user%2Fadmin "
            "/user/Admin /user//admin /secret/ /secret%00.png "
            "/%e8%af%be%e7%a8%8b /Costly /%C5%BFecret",
        }.items():
            for path in paths.split():
                self.assertEqual(decide(path.encode()), wanted, path)

    def test_a_stripped_prefix_is_no_way_round(self):
        paths = (b"/stripped/x", b"/stripped/user/admin", b"/stripped//Secret")
        self.assertEqual([decide(path) for path in paths], ["open", 400, 400])

    def test_a_route_to_another_upstream_hides_no_guard(self):
        self.assertEqual(decide(b"/stripped/user/elsewhere"), 400)

    def test_a_server_may_strip_the_prefix_once_more(self):
        paths = (b"/stripped/stripped/x", b"/stripped/stripped/secret", b"/stripped/strippedsecret")
        self.assertEqual([decide(path) for path in paths], ["open", 400, "open"])

    def test_the_work_on_an_odd_path_is_bounded(self):
        self.assertEqual(decide(b"/%" + b"25" * 3000), 400)
        self.assertEqual(decide(b"/a" * 30_000), "open")

    @SEEDED
    @given(st.lists(st.lists(st.sampled_from(PIECES), max_size=7), min_size=10, max_size=10))
    def test_no_spelling_reaches_a_guarded_resource(self, paths):
        for pieces in paths:
            check_no_bypass(("/" + "".join(pieces)).encode())
