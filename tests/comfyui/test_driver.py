"""The ComfyUI driver behind a real twistd. Saved workflows are the way in."""

import atexit
import functools
import json
import shutil
import signal
import tempfile
import time
from pathlib import Path

import httpx

from tests.e2e.test_jobs import ASYNC, JobHelpers
from tests.support.comfyui_case import ComfyCase, chain, color_of, node, plain, png, save, slow
from tests.support.processes import Gateway, free_port, until
from tests.support.servers import Redis

COLOR = {"color": "1.color"}
LOAD = node("LoadImage", image="trial.png")
WORKFLOWS = {
    "plain": (chain(plain(), save("secret-prefix")), COLOR),
    "slow": (chain(plain(), slow(), save()), COLOR),
    "invert": (chain(LOAD, node("ImageInvert"), save()), {"photo": "1.image"}),
}


def calls_to(server, path, method="POST"):
    return [one for one in server.calls if (one.method, one.target) == (method, path)]


@functools.cache
def shared_gateway():
    """A start costs more than most tests do, so each test gets this one by a reload."""
    folder, port = tempfile.mkdtemp(prefix="hairproxy-"), free_port()
    atexit.register(shutil.rmtree, folder)
    admin = {"listen": f"tcp:{port}:interface=127.0.0.1", "token": "test-admin-token"}
    config = {"workers": ["http://127.0.0.1:1"], "jobs": {}, "admin": admin}
    gateway = Gateway(config, folder, forked=True)
    atexit.register(gateway.start().kill)
    del gateway.config["workers"]
    return gateway, port


class DriverCase(JobHelpers, ComfyCase):
    def begin(self, servers, workflows=WORKFLOWS, dispatch=(), upstream=(), route=(), **config):
        routes = []
        for name, (graph, inputs) in workflows.items():
            (file := self.folder / f"{name}.json").write_text(json.dumps(graph))
            workflow = {"file": str(file), "inputs": inputs}
            routes.append({"path": f"/{name}", "workflow": workflow, **dict(route)})
        self.start_comfy(servers, routes, {"dispatch": dict(dispatch), **dict(upstream)}, **config)
        self.until_health(workers_online=len(servers))

    def start(self, config):
        self.gateway, self.admin_port = shared_gateway()
        self.http = httpx.Client(base_url=self.gateway.url, timeout=30, trust_env=False)
        self.addCleanup(self.http.close)
        seen = len(self.gateway.log)
        self.addCleanup(lambda: self.assertNotIn("Traceback", self.gateway.log[seen:]))
        for name in self.gateway.stored() if self.gateway.images.exists() else ():
            (self.gateway.images / name).unlink()
        self.reload(**{"limits": {}, **config})

    def ask(self, name, **fields):
        return self.http.post(f"/{name}", json=fields)

    def invert(self, color):
        return self.http.post("/invert", files={"photo": ("photo.png", png(color))})

    def job(self, name, **fields):
        reply = self.http.post(f"/{name}", json=fields, headers=ASYNC)
        self.assertEqual(reply.status_code, 202, reply.text)
        return reply.headers["location"]

    def files(self, reply):
        self.assertEqual(reply.status_code, 200, reply.text)
        return [self.http.get(url).content for url in reply.json()["urls"]]

    def colors(self, reply):
        return [color_of(one) for one in self.files(reply)]

    def held(self):
        """A stand-in whose slow prompts wait for its gate."""
        server = self.stand_in()
        server.gate.clear()
        return server

    def in_slow_node(self, *servers):
        """Wait for a prompt to get there, and return its server."""
        running = lambda: [one for one in servers if (run := one.running) and run.node_id == "2"]  # noqa: E731
        return until(running, what="a slow node")[0]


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


class WorkerFaults(DriverCase):
    def assertRunsElsewhere(self, mishap):
        servers = [self.held(), self.held()]
        self.begin(servers)
        reply = self.threads.submit(self.ask, "slow", color=9)
        first = self.in_slow_node(*servers)
        (other,) = set(servers) - {first}
        other.gate.set()
        mishap(first)
        self.assertEqual((self.colors(reply.result()), len(other.executed)), ([9], 1))

    def test_death(self):
        self.assertRunsElsewhere(lambda server: server.stop())

    def test_a_restart(self):
        self.assertRunsElsewhere(lambda server: server.restart())

    def test_an_interrupt_from_someone_else(self):
        self.assertRunsElsewhere(lambda one: httpx.post(f"{one.url}/interrupt", trust_env=False))

    def test_no_memory(self):
        self.assertRunsElsewhere(lambda one: (setattr(one, "out_of_memory", 1), one.gate.set()))

    def test_an_output_that_is_gone(self):
        def lose_outputs(server):
            server.before = lambda call: call.path == "/view" and not call.reply(b"", 404)
            server.gate.set()

        self.assertRunsElsewhere(lose_outputs)

    def test_a_job_runs_again_on_the_only_worker(self):
        self.begin([server := self.stand_in()])
        server.out_of_memory = True
        job = self.job("plain", color=2)
        until(lambda: calls_to(server, "/history"))
        server.out_of_memory = False
        self.assertEqual(self.colors(self.result(job)), [2])

    def test_a_worker_with_someone_elses_prompt_is_busy(self):
        self.begin([server := self.held()])
        httpx.post(f"{server.url}/prompt", json={"prompt": WORKFLOWS["slow"][0]}, trust_env=False)
        self.in_slow_node(server)
        reply = self.threads.submit(self.ask, "plain", color=3)
        until(lambda: len(calls_to(server, "/queue", "GET")) > 1)
        self.assertEqual(server.pending, [])
        server.gate.set()
        self.assertEqual(self.colors(reply.result()), [3])

    def test_a_lost_answer_does_not_double_the_prompt(self):
        self.begin([server := self.stand_in()])
        self.ask("plain")
        server.answers_to_lose, server.takes_sockets = 2, False
        self.assertEqual(self.colors(self.ask("plain", color=1)), [1])
        server.drop_sockets()
        self.assertEqual(self.colors(self.ask("plain", color=2)), [2])
        self.assertEqual(len(server.executed), 3)

    def test_a_prompt_that_never_arrived_is_sent_again(self):
        self.begin([server := self.stand_in()])
        self.ask("plain")
        server.before = lambda call: (
            len(calls_to(server, "/prompt")) == 2 and call.path == "/prompt" and not call.hang_up()
        )
        self.assertEqual((self.colors(self.ask("plain", color=1)), len(server.executed)), ([1], 2))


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


class Stopping(DriverCase):
    def leave(self, server):
        head = "POST /slow HTTP/1.1\r\nHost: h\r\nContent-Length: 0\r\n\r\n"
        with self.connect(head.encode()):
            self.in_slow_node(server)

    def test_a_cancelled_job_is_interrupted_by_its_id(self):
        self.begin([server := self.held()])
        job = self.job("slow")
        until(lambda: self.status(job)["progress"])
        self.http.delete(job)
        self.assertEqual(self.colors(self.ask("plain", color=1)), [1])
        asked = json.loads(calls_to(server, "/interrupt")[0].body)
        self.assertEqual(asked, {"prompt_id": server.executed[0][1]})

    def test_a_job_that_is_cancelled_before_its_prompt_is_answered_is_stopped(self):
        self.begin([server := self.held()])
        server.takes_sockets = False
        server.drop_sockets()
        server.before = lambda call: call.path == "/prompt" and setattr(call, "send", len)
        job = self.job("slow")
        self.in_slow_node(server)
        self.http.delete(job)
        until(lambda: server.history)
        self.until_health(workers_busy=0)

    def test_a_client_that_leaves_stops_its_prompt(self):
        self.begin([server := self.held()])
        self.leave(server)
        until(lambda: server.history)

    def test_unless_prompts_are_to_finish(self):
        self.begin([server := self.held()], dispatch={"on_disconnect": "finish"})
        self.leave(server)
        waiting = self.queue(b"", path="/plain")
        time.sleep(0.1)
        server.gate.set()
        self.assertEqual((waiting.result().status_code, calls_to(server, "/interrupt")), (200, []))

    def test_a_prompt_that_is_late_and_will_not_stop_keeps_its_slot(self):
        dispatch = {"request_timeout_seconds": 0.5}
        self.begin([server := self.held()], dispatch=dispatch)
        server.interruptible = False
        self.assertError(self.ask("slow"), 504, "GW_UPSTREAM_TIMEOUT")
        waiting = self.queue(b"", path="/plain")
        stuck = 'hairproxy_workers_stuck{upstream="comfy"} 1'
        until(lambda: stuck in self.admin("GET", "/metrics").text)
        self.assertEqual(len(calls_to(server, "/prompt")), 1)
        server.interruptible = True
        self.assertEqual(waiting.result().status_code, 200)


class Restarts(DriverCase):
    start = ComfyCase.start

    def crash_during_a_job(self, servers, waiting=0, **config):
        self.begin(servers, jobs={}, **config)
        job = self.job("slow", color=7)
        server = self.in_slow_node(*servers)
        self.others = [self.job("plain", color=n) for n in range(waiting)]
        self.gateway.kill()
        return job, server

    def test_a_running_prompt_is_picked_up_with_its_progress(self):
        servers = [self.held(), self.held()]
        job, server = self.crash_during_a_job(servers)
        self.gateway.start()
        until(lambda: server.executed[0][3]["client_id"] in server.clients)
        server.running.step(2, 2, b"")
        until(lambda: self.status(job)["progress"])
        server.gate.set()
        self.assertEqual(self.colors(self.result(job)), [7])
        self.assertEqual(sum(len(one.executed) for one in servers), 1)
        until(lambda: len(server.clients) == 1)

    def test_one_that_ended_meanwhile_is_found_without_a_call_for_each_job(self):
        job, server = self.crash_during_a_job([self.held()], waiting=20)
        server.gate.set()
        until(lambda: server.history)
        server.calls.clear()
        self.gateway.start()
        results = [self.colors(self.result(one)) for one in (job, *self.others)]
        self.assertEqual(results, [[7], *([n] for n in range(20))])
        self.assertEqual(len(server.executed), 21)
        self.assertLess(sum(one.path.startswith("/history") for one in server.calls), 25)

    def test_one_that_others_prompts_have_buried_is_found(self):
        job, server = self.crash_during_a_job([self.held()])
        server.gate.set()
        until(lambda: server.history).update({str(n): {} for n in range(100)})
        self.gateway.start()
        self.assertEqual((self.colors(self.result(job)), len(server.executed)), ([7], 1))

    def test_one_that_the_ledger_never_heard_had_started_is_found(self):
        server = self.stand_in()
        self.begin([server], jobs={"max_runs": 1})
        server.before = lambda call: call.path == "/prompt" and self.gateway.signal(signal.SIGKILL)
        self.threads.submit(self.http.post, "/plain", json={}, headers={"Idempotency-Key": "k"})
        until(lambda: server.history)
        server.before = lambda call: False
        self.gateway.kill()
        self.gateway.start()
        reply = self.http.post("/plain", json={}, headers={"Idempotency-Key": "k"})
        self.assertEqual((self.colors(reply), len(server.executed)), ([0], 1))

    def test_another_instance_picks_it_up(self):
        redis, server = self.run_process(Redis(self.folder)), self.held()
        job, _ = self.crash_during_a_job([server], redis=redis.url)
        self.begin([server], jobs={}, redis=redis.url)
        until(lambda: server.executed[0][3]["client_id"] in server.clients, 40)
        server.gate.set()
        self.assertEqual((self.colors(self.result(job)), len(server.executed)), ([7], 1))
