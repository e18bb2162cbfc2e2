"""The ComfyUI driver's results, its refusals and its socket."""

import shutil
import time
from pathlib import Path

from tests.comfyui.driver_case import COLOR, DriverCase, calls_to
from tests.support.comfyui_case import chain, color_of, node, plain, png, save
from tests.support.processes import until


class Results(DriverCase):
    def test_every_request_gets_its_own_picture(self):
        self.begin(self.servers(2))
        colors = [n % 8 for n in range(24)]
        made = self.threads.map(lambda color: self.ask("plain", color=color), colors)
        inverted = self.threads.map(self.invert, colors)
        self.assertEqual([self.colors(one) for one in made], [[n] for n in colors])
        self.assertEqual([self.colors(one) for one in inverted], [[0xFFFFFF - n] for n in colors])

    def test_the_reply_lists_saved_files_in_order_and_nothing_of_the_worker_or_the_graph(self):
        graph = chain(plain(1, count=2), save("secret-prefix"))
        graph["3"] = node("PreviewImage", images=["1", 0])
        graph["4"] = plain(2)
        graph["5"] = node("SaveImage", images=["4", 0], filename_prefix="secret-prefix")
        self.begin(self.servers(), {"many": (graph, {})})
        reply = self.ask("many")
        self.assertEqual(self.colors(reply), [1, 1, 2])
        outputs, url = reply.json()["outputs"], reply.json()["urls"][2]
        file = {"filename": Path(url).name, "subfolder": "", "type": "output", "url": url}
        self.assertEqual(outputs["5"], {"images": [file]})
        self.assertEqual([one["type"] for one in outputs["3"]["images"]], ["temp"] * 2)
        stored = [(self.gateway.images / name).read_bytes() for name in self.gateway.stored()]
        self.assertEqual([b"secret-prefix" in one for one in stored], [False] * 5)

    def test_numeric_errors_put_the_reply_in_an_envelope(self):
        self.begin(self.servers(), route={"errors": "numeric"})
        body = self.ask("plain", color=5).json()
        self.assertEqual(body["code"], 0)
        self.assertEqual(color_of(self.http.get(body["data"]["urls"][0]).content), 5)

    def test_video_audio_and_models_are_copied(self):
        graph = chain(plain(), node("SaveTestVideo", filename_prefix="v"))
        saved = {"images": ["1", 0], "filename_prefix": "a/b"}
        graph["3"] = node("SaveTestAudio", **saved)
        graph["4"] = node("SaveBytes", **saved, key="3d", size=9_000_000)
        self.begin([server := self.stand_in()], {"media": (graph, {})})
        reply = self.ask("media")
        made = [next(server.folder.rglob(f"*.{end}")) for end in ("mp4", "wav", "glb")]
        self.assertTrue(self.files(reply) == [one.read_bytes() for one in made])
        video = reply.json()["outputs"]["2"]["gifs"][0]
        self.assertEqual(set(video), {"filename", "subfolder", "type", "url", "format"})

    def test_outputs_over_the_limit_are_refused_and_none_is_kept(self):
        graph = chain(plain(), node("SaveBytes", filename_prefix="a", key="3d", size=6_000_000))
        graph["3"] = node("SaveBytes", **graph["2"]["inputs"] | {"filename_prefix": "b"})
        limits = {"reply_inflated_bytes": 10_000_000}
        self.begin([self.stand_in()], {"large": (graph, {})}, limits=limits)
        self.assertError(self.ask("large"), 422, "GW_PROMPT_FAILED")
        until(lambda: not self.gateway.stored())

    def test_emptied_folders_cost_no_request_and_a_photo_is_otherwise_uploaded_once(self):
        self.begin([server := self.stand_in()])
        self.assertEqual([self.colors(self.invert(0)) for _ in range(2)], [[0xFFFFFF]] * 2)
        self.assertEqual(len(calls_to(server, "/upload/image")), 1)
        for name in ("input/hairproxy", "output"):
            shutil.rmtree(server.folder / name)
        self.assertEqual(self.colors(self.invert(0)), [0xFFFFFF])

    def test_the_next_prompt_runs_while_outputs_are_fetched(self):
        self.begin([server := self.stand_in()])
        server.before = lambda call: (
            call.path == "/view" and not until(lambda: len(server.executed) == 2)
        )
        replies = self.threads.map(lambda color: self.ask("plain", color=color), (1, 2))
        self.assertEqual([self.colors(one) for one in replies], [[1], [2]])

    def test_the_next_photo_is_uploaded_while_the_worker_computes(self):
        self.begin([server := self.held()])
        self.threads.submit(self.ask, "slow")
        self.in_slow_node(server)
        reply = self.threads.submit(self.invert, 0)
        until(lambda: calls_to(server, "/upload/image"))
        server.gate.set()
        self.assertEqual(self.colors(reply.result()), [0xFFFFFF])
        self.assertEqual(len(calls_to(server, "/upload/image")), 1)

    def test_a_node_that_reuses_a_name_keeps_the_slot_until_its_file_is_fetched(self):
        graph = chain(plain(), node("SaveUnderOneName"))
        self.begin([server := self.stand_in()], {"fixed": (graph, COLOR)})
        server.before = lambda call: call.path == "/view" and time.sleep(0.1)
        replies = self.threads.map(lambda color: self.ask("fixed", color=color), (1, 2))
        self.assertEqual([self.colors(one) for one in replies], [[1], [2]])

    def test_every_call_has_the_upstreams_credentials(self):
        server = self.stand_in()
        server.before = lambda call: (
            (call.headers["authorization"], call.headers["x-internal-token"]) != ("Key k", "old")
            and not call.reply({}, 401)
        )
        secrets = {"headers": {"Authorization": "Key k"}, "shared_password": ["new", "old"]}
        self.begin([server], upstream=secrets)
        self.assertEqual((self.colors(self.invert(0)), len(server.clients)), ([0xFFFFFF], 1))


class ClientFaults(DriverCase):
    def test_a_refusal_names_the_field_and_nothing_else(self):
        self.begin(self.servers())
        reply = self.ask("plain", color=1 << 30)
        self.assertError(reply, 400, "GW_PROMPT_REFUSED")
        self.assertIn("the field color is refused: Value 1073741824 bigger", reply.text)
        self.assertNotIn("EmptyImage", reply.text)

    def test_a_failing_prompt_runs_once_and_shows_no_path(self):
        self.begin(self.servers(2))
        reply = self.http.post("/invert", files={"photo": ("photo.png", png(0)[:20])})
        self.assertError(reply, 422, "GW_PROMPT_FAILED")
        self.assertEqual(self.gateway.line(reply.headers["x-request-id"])["attempts"], 1)
        self.assertNotRegex(reply.text, "input/|hairproxy-|LoadImage|traceback")

    def test_a_workflow_of_which_only_a_part_is_valid_is_refused(self):
        graph = chain(plain(), save())
        graph |= {"3": plain(), "4": node("PreviewImage", images=["3", 0])}
        self.begin(self.servers(), {"two": (graph, COLOR)})
        self.assertError(self.ask("two", color=-1), 400, "GW_PROMPT_REFUSED")
        self.assertEqual(self.colors(self.ask("two", color=3)), [3])

    def test_a_prompt_goes_to_the_worker_that_has_its_nodes_until_none_has(self):
        servers = [self.stand_in() for _ in range(3)]
        self.begin(servers)
        for server in servers[:2]:
            server.node_names.remove("SaveImage")
        self.assertEqual(self.colors(self.ask("plain", color=4)), [4])
        self.assertEqual(self.health()["workers_online"], 3)
        servers[2].node_names.remove("SaveImage")
        self.assertError(self.ask("plain"), 400, "GW_PROMPT_REFUSED")


class Sockets(DriverCase):
    def test_with_a_socket_a_prompt_takes_three_calls(self):
        self.begin([server := self.stand_in()])
        self.ask("plain")
        server.calls.clear()
        self.ask("plain", color=1)
        paths = [one.path.split("/")[1] for one in server.calls if one.path != "/system_stats"]
        self.assertEqual(paths, ["prompt", "history", "view"])

    def test_polling_takes_over_and_the_socket_comes_back(self):
        self.begin([server := self.held()])
        reply = self.threads.submit(self.ask, "slow", color=6)
        self.in_slow_node(server).takes_sockets = False
        server.drop_sockets()
        until(lambda: not server.clients)
        server.gate.set()
        self.assertEqual((self.colors(reply.result()), len(server.executed)), ([6], 1))
        server.takes_sockets = True
        until(lambda: server.clients)

    def test_a_socket_that_the_worker_has_unlisted_is_renewed(self):
        self.begin([server := self.stand_in()])
        self.ask("plain")
        server.clients.clear()
        self.assertEqual(self.colors(self.ask("plain", color=1)), [1])
        until(lambda: server.clients)

    def test_a_reload_keeps_a_socket_and_closes_that_of_a_removed_worker(self):
        kept, removed = servers = [self.stand_in(), self.stand_in()]
        self.begin(servers)
        until(lambda: kept.clients and removed.clients)
        before = dict(kept.clients)
        self.reload(upstreams={"comfy": {"kind": "comfyui", "workers": [kept.url]}})
        until(lambda: not removed.clients)
        self.assertEqual(kept.clients, before)
