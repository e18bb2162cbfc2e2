"""Roles, users and audiences, as identity providers write them."""

from tests.auth.test_tokens import TokenCase
from tests.support.keys import token

ZITADEL = "urn:zitadel:iam:org:project:roles"


class Roles(TokenCase):
    def roles(self, value, name="roles", **settings):
        return self.roles_in({name: value}, name, **settings)

    def roles_in(self, claims, path, **settings):
        self.trusting(roles_claim=path, **settings)
        return dict(self.identity(token(**claims)).headers)[b"x-user-roles"].decode()

    def test_a_client_id_with_dots(self):
        clients = {"app": {"roles": ["no"]}, "app.example.com": {"roles": ["a"]}}
        path = "resource_access.app.example.com.roles"
        self.assertEqual(self.roles_in({"resource_access": clients}, path), "a")

    def test_a_path_into_a_namespaced_claim(self):
        claims = {"https://app.example/meta": {"roles": ["a"]}}
        self.assertEqual(self.roles_in(claims, "https://app.example/meta.roles"), "a")

    def test_a_plain_path_beats_a_key_with_dots(self):
        claims = {"a": {"b.c": ["no"], "b": {"c": ["yes"]}}, "a.b": {"c": ["no"]}}
        self.assertEqual(self.roles_in(claims, "a.b.c"), "yes")

    def test_several_claims(self):
        claims = {"cognito:groups": ["a"], "scope": "b a"}
        self.assertEqual(self.roles_in(claims, ["cognito:groups", "absent", "scope"]), "a,b")

    def test_an_object_of_roles(self):
        granted = {"a": {"1": "one.example"}, "name": {"2": "two.example"}}
        for value in (granted, [granted], {"a": True, "off": False, "name": True}):
            self.assertEqual(self.roles(value, ZITADEL), "a,name")

    def test_a_list_of_objects(self):
        items = [
            {"id": "1", "key": "a", "name": "Shown"},
            {"value": "b", "display": "Shown", "primary": True},
            {"authority": "c"},
            {"owner": "org", "name": "d"},
        ]
        self.assertEqual(self.roles(items), "a,b,c,d")

    def test_scopes_are_split_at_spaces(self):
        for name in ("scope", "scp"):
            self.assertEqual(self.roles("a  b,c", name), "a,b%2Cc")

    def test_other_strings_are_split_at_commas(self):
        for text in ("a,b", " a, b,", "[a, b]", '["a", "b"]'):
            self.assertEqual(self.roles(text), "a,b")

    def test_one_name_stays_whole(self):
        for value, header in (
            ("not admin", "not%20admin"),
            (["not admin", "x,admin"], "not%20admin,x%2Cadmin"),
            ("CN=a,OU=admin", "CN=a%2COU=admin"),
        ):
            self.assertEqual(self.roles(value), header)

    def test_a_name_that_a_route_asks_for_stays_whole(self):
        self.assertEqual(self.roles("sales,admin", route_roles={"sales,admin"}), "sales%2Cadmin")

    def test_a_separator_of_ones_own(self):
        self.assertEqual(self.roles("a b,c", roles_separator=" "), "a,b%2Cc")
        self.assertEqual(self.roles("a b,c", roles_separator=""), "a%20b%2Cc")

    def test_an_odd_claim_grants_nothing(self):
        for value in (
            True,
            1.5,
            "\ud800",
            "[" * 5000 + "]" * 5000 + "\ud800",
            [["admin"], None, {"id": 1, "primary": True}],
            {"admin": 0},
            {"roles": ["admin"]},
            {"admin": {"roles": ["viewer"]}},
        ):
            self.assertEqual(self.roles(value), "", value)

    def test_an_odd_item_leaves_the_others(self):
        self.assertEqual(self.roles(["a", None, {}, 7]), "a,7")


class Users(TokenCase):
    def setUp(self):
        self.trusting(user_claim=["sub", "client_id", "act.sub"])

    def test_the_first_that_is_present(self):
        for claims, user in (
            ({"client_id": "app"}, "u1"),
            ({"sub": None, "client_id": "app"}, "app"),
            ({"sub": "", "act": {"sub": 0}}, "0"),
        ):
            self.assertEqual(self.identity(token(**claims)).user, user)

    def test_none_is_present(self):
        self.assertEqual(self.refusal(token(sub=None)), "GW_INVALID_CLAIMS")

    def test_an_unusable_one_is_not_passed_over(self):
        self.assertEqual(self.refusal(token(sub=["a"], client_id="app")), "GW_INVALID_CLAIMS")


class Audiences(TokenCase):
    def setUp(self):
        self.trusting(audience=["app", "cli"], audience_claim="client_id")

    def test_the_named_claim_is_checked(self):
        for claims in ({"client_id": "app"}, {"client_id": ["x", "cli"], "aud": "other"}):
            self.assertEqual(self.identity(token(**claims)).user, "u1")

    def test_nothing_else_will_do(self):
        for value in (None, "", "ap", "app x", {"app": 1}, [["app"]], True):
            self.assertEqual(self.refusal(token(client_id=value, aud="app")), "GW_INVALID_TOKEN")
