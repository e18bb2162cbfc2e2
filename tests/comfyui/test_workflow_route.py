"""Saved workflows through a real gateway."""

import json

from tests.support.comfyui_case import ComfyCase, chain, color_of, node, plain, png, save
from tests.support.keys import bearer, jwk
from tests.support.processes import ROOT, Gateway
from tests.support.workers import b64

EXAMPLE = json.loads((ROOT / "etc/servers/comfyui.json").read_text())["routes"][0]
BLUR = EXAMPLE | {
    "workflow": EXAMPLE["workflow"] | {"file": str(ROOT / EXAMPLE["workflow"]["file"])}
}


class RouteCase(ComfyCase):
    def route(self, graph, path="/a", **inputs):
        (self.folder / f"{path[1:]}.json").write_text(json.dumps(graph))
        workflow = {"file": f"{path[1:]}.json", "inputs": inputs}
        return {"path": path, "upstream": "comfy", "workflow": workflow}

    def color(self, reply):
        self.assertEqual(reply.status_code, 200, reply.text)
        return color_of(self.http.get(reply.json()["urls"][0]).content)


class Route(RouteCase):
    def test_the_example_takes_a_form_or_json_and_a_photo_over_the_usual_limit(self):
        self.start_comfy(self.servers(), [BLUR])
        large = png(0x00FF00, 64) + bytes(11 << 20)
        reply = self.http.post("/blur", files={"photo": large}, data={"sigma": "1.5"})
        self.assertGreater(self.color(reply) >> 8, 0xF0)
        reply = self.http.post("/blur", json={"photo": b64(png(0, 64)), "radius": 2})
        self.assertEqual(self.color(reply), 0)

    def test_a_bad_field_reaches_no_worker_and_makes_no_job(self):
        self.start_comfy([server := self.stand_in()], [BLUR], jobs={})
        fields = {"photo": b64(png(0)), "radius": 1.5}
        reply = self.http.post("/blur", json=fields, headers={"Prefer": "respond-async"})
        self.assertError(reply, 400, "GW_BAD_REQUEST")
        self.assertEqual(reply.json()["error"]["details"], {"field": "radius"})
        self.assertEqual([call.target for call in server.calls if call.method == "POST"], [])

    def test_a_retry_is_known_though_its_form_differs(self):
        self.start_comfy(self.servers(), [BLUR], jobs={})

        def post(name, color):
            files = {"photo": (name, png(color, 64))}
            return self.http.post("/blur", files=files, headers={"Idempotency-Key": "k"})

        first, again = post("a.png", 1), post("b.png", 1)
        self.assertEqual(
            (again.json(), again.headers["idempotent-replayed"]), (first.json(), "true")
        )
        self.assertEqual(post("a.png", 2).status_code, 422)

    def test_tokens_and_signed_links(self):
        keys = self.worker(lambda call: call.reply({"keys": [jwk()]}))
        route = self.route(chain(plain(3), save()))
        settings = {"jwt": {"jwks_url": keys.url}, "images": {"signing_key": "k" * 32}}
        self.start_comfy(self.servers(), [route], **settings)
        self.assertEqual(self.http.post("/a").status_code, 401)
        reply = self.http.post("/a", headers=bearer())
        self.assertEqual(self.color(reply), 3)
        self.assertEqual(self.http.get(reply.json()["urls"][0].partition("?")[0]).status_code, 403)

    def test_a_reload_reads_the_file_again(self):
        self.start_comfy(self.servers(), [self.route(chain(plain(1), save()))])
        self.route(chain(plain(2), save()))
        self.reload()
        self.assertEqual(self.color(self.http.post("/a")), 2)


class Check(RouteCase):
    def test_it_lists_the_fields_and_what_each_worker_lacks(self):
        (server,) = self.servers()
        graph = {
            "1": node("CheckpointLoaderSimple", ckpt_name="absent.ckpt"),
            "2": node("Absent Node/2", model=["1", 0]),
        }
        upstreams = {"comfy": {"kind": "comfyui", "workers": [server.url]}}
        config = {"upstreams": upstreams, "routes": [BLUR, self.route(graph)]}
        ran = self.cli("check", "--probe", "--config", Gateway(config, self.folder).path)
        self.assertEqual((ran.returncode, ran.stdout.count("FAULT")), (1, 2), ran)
        for line in (
            "  photo: a picture, required (10.image of LoadImage)",
            "ok    worker 1 has all that /blur needs",
            "FAULT worker 1 cannot run /a: it lacks the node Absent Node/2",
            "FAULT worker 1 cannot run /a: it lacks the model file absent.ckpt (1.ckpt_name)",
        ):
            self.assertIn(line, ran.stdout)
