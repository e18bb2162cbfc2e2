"""The pool as one ComfyUI, through a real gateway."""

import websocket

from tests.comfyui.callers import (
    Caller,
    SharedGateway,
    end_sharing,
    from_file,
    heard,
    ids_in,
    lengthy,
    picture,
)
from tests.support.comfyui_case import chain, color_of, node, plain, save
from tests.support.processes import until

tearDownModule = end_sharing


class Prompting(SharedGateway):
    def test_the_socket_tells_a_prompts_life_in_comfyuis_order(self):
        socket = self.ann.connect()
        messages = heard(socket, self.ann.submit(picture(), client_id="c", prompt_id="mine"))
        kinds = [kind for kind, _ in messages]
        self.assertEqual(next(one for one in kinds if one != "status"), "execution_start")
        self.assertEqual(kinds[-4:], ["executed", "execution_success", "status", "executing"])
        self.assertEqual(ids_in(messages), {"mine"})

    def test_a_socket_is_greeted_with_its_id(self):
        self.ann.connect("me")
        status = {"status": {"exec_info": {"queue_remaining": 0}}, "sid": "me"}
        self.assertEqual(self.ann.greeting, {"type": "status", "data": status})

    def test_history_and_view_work_as_soon_as_the_end_is_told(self):
        socket = self.ann.connect()
        prompt_id = self.ann.submit(picture(7), client_id="c")
        output = dict(heard(socket, prompt_id))["executed"]["output"]
        self.assertEqual(self.ann.get(f"/history/{prompt_id}")[prompt_id]["outputs"], {"2": output})
        self.assertEqual(color_of(self.ann.view(**output["images"][0]).content), 7)

    def test_view_gives_a_range_as_a_video_player_asks(self):
        file = self.ann.output(self.ann.submit(picture()))
        part = self.ann.call("GET", "/view", {"Range": "bytes=1-3"}, params=file)
        self.assertEqual((part.status_code, part.content), (206, b"PNG"))

    def test_a_history_entry_has_the_prompt_but_not_its_secrets(self):
        extra = {"api_key_comfy_org": "secret", "note": 1}
        entry = self.ann.entry(self.ann.submit(picture(), client_id="c", extra_data=extra))
        self.assertEqual(entry["prompt"][2:], [picture(), {"note": 1, "client_id": "c"}, ["2"]])
        self.assertEqual(entry["status"]["status_str"], "success")

    def test_pictures_that_are_sent_on_the_socket_arrive(self):
        socket = self.ann.connect()
        graph = chain(plain(9, count=2), node("SaveImageWebsocket"))
        messages = heard(socket, self.ann.submit(graph, client_id="c"))
        self.assertEqual([color_of(one[8:]) for kind, one in messages if kind == "binary"], [9, 9])

    def test_an_end_that_no_socket_heard_is_told_to_the_next_and_only_once(self):
        first = self.ann.submit(picture(), client_id="c")
        until(lambda: self.ann.get("/history"))
        self.assertIn("executed", dict(heard(self.ann.connect(), first)))
        socket = self.ann.connect()
        second = self.ann.submit(picture(), client_id="c")
        self.assertEqual(ids_in(heard(socket, second)), {second})

    def test_an_end_that_was_read_from_history_is_not_told_later(self):
        self.ann.entry(self.ann.submit(picture(), client_id="c"))
        socket = self.ann.connect()
        second = self.ann.submit(picture(), client_id="c")
        self.assertEqual(ids_in(heard(socket, second)), {second})

    def test_every_spelling_of_the_paths_works(self):
        for color, prefix in enumerate(("/api", "/cut", "/cut/api", "/whole/way/api", "/numeric")):
            caller = Caller(self, self.ann.gateway, prefix=prefix)
            self.assertEqual(caller.color(caller.submit(picture(color))), color)

    def test_other_paths_and_methods_are_refused(self):
        for path in ("/", "/free", "/api/userdata", "/internal/logs", "/history/a/b", "/cut"):
            self.assertError(self.ann.call("GET", path), 404, "GW_NOT_FOUND")
        self.assertEqual(self.ann.call("DELETE", "/queue").headers["allow"], "GET, POST")

    def test_bad_requests_are_400(self):
        replies = [
            self.ann.call("GET", "/ws"),
            self.ann.call("GET", "/history?max_items=all"),
            self.ann.call("POST", "/queue", content=b"{"),
            self.ann.post("/history", delete="x"),
            self.ann.post("/upload/image"),
            self.ann.upload(1, subfolder="../output"),
            self.ann.upload(1, type="models"),
        ]
        for reply in replies:
            self.assertError(reply, 400, "GW_BAD_REQUEST")

    def test_a_socket_needs_a_token(self):
        url = f"ws://127.0.0.1:{self.ann.gateway.port}/ws"
        with self.assertRaises(websocket.WebSocketBadStatusException) as raised:
            websocket.create_connection(url, 15, http_no_proxy=["*"])
        self.assertEqual(raised.exception.status_code, 401)

    def test_an_unknown_node_is_refused_in_comfyuis_shape(self):
        reply = self.ann.post("/prompt", prompt=chain(node("NoSuchNode"), save()))
        self.assertEqual(
            (reply.status_code, reply.json()["error"]["type"]), (400, "invalid_prompt")
        )
        self.assertEqual(self.ann.get("/history"), {})

    def test_history_is_paged_and_deleted(self):
        for name in "abc":
            self.ann.entry(self.ann.submit(picture(), prompt_id=name))
        self.assertEqual(list(self.ann.get("/history", max_items=2)), ["b", "c"])
        self.assertEqual(list(self.ann.get("/history", max_items=1, offset=0)), ["a"])
        self.ann.post("/history", delete=["b"])
        self.assertEqual(list(self.ann.get("/history")), ["a", "c"])
        self.ann.post("/history", clear=True)
        self.assertEqual(self.ann.get("/history"), {})

    def test_a_prompt_that_is_sent_again_with_its_key_runs_once(self):
        options = {"json": {"prompt": picture()}, "headers": {"Idempotency-Key": "k"}}
        first, again = (self.ann.call("POST", "/prompt", **options).json() for _ in range(2))
        self.assertEqual(first, again)
        options["json"] = {"prompt": picture(2)}
        self.assertEqual(self.ann.call("POST", "/prompt", **options).status_code, 422)

    def test_other_bytes_under_a_used_name_get_a_number(self):
        names = [self.ann.upload(color).json()["name"] for color in (1, 2, 1)]
        names.append(self.ann.upload(3, overwrite="true").json()["name"])
        self.assertEqual(names, ["a.png", "a (1).png", "a.png", "a.png"])
        self.assertEqual(color_of(self.ann.view(filename="a.png", type="input").content), 3)

    def test_an_upload_may_have_a_subfolder_and_a_type(self):
        answer = self.ann.upload(4, subfolder="x/y", type="temp").json()
        self.assertEqual(answer, {"name": "a.png", "subfolder": "x/y", "type": "temp"})
        self.assertEqual(self.ann.color(self.ann.submit(from_file("x/y/a.png [temp]"))), 4)

    def test_an_upload_is_never_served_as_a_page(self):
        self.ann.upload(1, "a.html")
        reply = self.ann.view(filename="a.html", type="input")
        self.assertEqual(reply.headers["content-type"], "application/octet-stream")

    def test_an_output_can_be_its_owners_next_input_and_nobody_elses(self):
        graph = from_file(self.ann.output(self.ann.submit(picture(5)))["filename"] + " [output]")
        self.assertEqual(self.ann.color(self.ann.submit(graph)), 5)
        self.assertEqual(self.bob.post("/prompt", prompt=graph).status_code, 400)

    def test_callers_who_use_the_same_names_each_get_their_own(self):
        callers = {1: self.ann, 2: self.bob}
        sockets = {color: caller.connect() for color, caller in callers.items()}
        for color, caller in callers.items():
            self.assertEqual(caller.upload(color, overwrite="true").json()["name"], "a.png")
        for caller in callers.values():
            caller.submit(from_file("a.png"), client_id="c", prompt_id="p")
        for color, caller in callers.items():
            kinds = [kind for kind, _ in heard(sockets[color], "p")]
            self.assertEqual((kinds.count("execution_start"), caller.color("p")), (1, color))

    def test_anothers_history_and_files_are_out_of_reach(self):
        self.ann.upload(1)
        file = self.ann.output(self.ann.submit(picture(), prompt_id="p"))
        own = self.bob.output(self.bob.submit(picture(), prompt_id="q"))["filename"]
        self.assertEqual((self.bob.get("/history/p"), list(self.bob.get("/history"))), ({}, ["q"]))
        stored = file["filename"].partition("_")[2]
        for name in (file["filename"], stored, f"{own[:32]}_{stored}", "a.png [input]"):
            self.assertEqual(self.bob.view(filename=name).status_code, 404)
        self.assertEqual(self.bob.post("/prompt", prompt=from_file("a.png")).status_code, 400)
        self.bob.post("/history", clear=True, delete=["p"])
        self.assertEqual(list(self.ann.get("/history")), ["p"])

    def test_object_info_lists_only_the_callers_uploads(self):
        self.ann.upload(1, "ann.png")
        self.bob.upload(1, "bob.png")
        one, every = self.ann.get("/object_info/LoadImage"), self.ann.get("/object_info")
        self.assertEqual(one["LoadImage"]["input"]["required"]["image"][0], ["ann.png"])
        self.assertEqual(one, {"LoadImage": every["LoadImage"]})
        self.assertEqual(self.ann.get("/object_info/NoSuchNode"), {})

    def test_system_stats_hide_the_command_line(self):
        stats = self.ann.get("/system_stats")
        self.assertEqual((stats["system"]["argv"], stats["devices"][0]["type"]), ([], "cpu"))


class WhileTheWorkerIsBusy(SharedGateway):
    @classmethod
    def make_workers(cls, host):
        return [host.stand_in()]

    def setUp(self):
        super().setUp()
        self.gate = self.workers[0].gate
        self.gate.clear()
        self.addCleanup(self.finish)

    def finish(self):
        self.gate.set()
        until(lambda: self.ann.queue() == self.bob.queue() == [[], []], what="an empty queue")

    def test_the_queue_shows_only_the_callers_prompts(self):
        running, waiting = self.ann.start(lengthy()), self.bob.submit(picture())
        self.assertEqual((self.ann.queue(), self.bob.queue()), ([[running], []], [[], [waiting]]))
        self.assertEqual(self.bob.get("/prompt"), {"exec_info": {"queue_remaining": 1}})

    def test_control_calls_wait_for_no_slot(self):
        self.ann.start(lengthy())
        self.assertIn("devices", self.bob.get("/system_stats"))
        self.assertEqual(self.bob.upload(1).status_code, 200)

    def test_a_waiting_prompt_keeps_the_upload_that_it_was_given(self):
        self.bob.start(lengthy())
        self.ann.upload(1)
        prompt_id = self.ann.submit(from_file("a.png"))
        self.ann.upload(2, overwrite="1")
        self.gate.set()
        self.assertEqual(self.ann.color(prompt_id), 1)

    def test_an_interrupt_stops_the_running_prompt_and_no_other(self):
        socket = self.ann.connect()
        running, waiting = self.ann.start(lengthy(), client_id="c"), self.ann.submit(picture(3))
        self.ann.call("POST", "/interrupt")
        self.assertIn("execution_interrupted", dict(heard(socket, running)))
        self.assertEqual(self.ann.entry(running)["status"]["status_str"], "error")
        self.assertEqual(self.ann.color(waiting), 3)

    def test_an_interrupt_for_another_id_does_nothing(self):
        running = self.ann.start(lengthy())
        self.ann.post("/interrupt", prompt_id="other")
        self.assertEqual(self.ann.queue(), [[running], []])

    def test_a_deleted_prompt_never_runs_and_leaves_no_history(self):
        running = self.ann.start(lengthy())
        deleted, kept = self.ann.submit(picture(77)), self.ann.submit(picture())
        self.ann.post("/queue", delete=[running, deleted])
        self.finish()
        self.assertEqual(list(self.ann.get("/history")), [running, kept])
        colors = [item[2]["1"]["inputs"].get("color") for item in self.workers[0].executed]
        self.assertNotIn(77, colors)

    def test_nobody_stops_anothers_prompts(self):
        running, waiting = self.ann.start(lengthy()), self.ann.submit(picture())
        self.bob.post("/interrupt")
        self.bob.post("/interrupt", prompt_id=running)
        self.bob.post("/queue", clear=True, delete=[running, waiting])
        self.assertEqual(self.ann.queue(), [[running], [waiting]])

    def test_an_id_that_is_used_twice_runs_twice_and_history_keeps_the_later(self):
        self.ann.start(lengthy(1), prompt_id="p")
        self.ann.submit(picture(2), prompt_id="p")
        self.assertEqual(self.ann.queue(), [["p"], ["p"]])
        self.finish()
        self.assertEqual((list(self.ann.get("/history")), self.ann.color("p")), (["p"], 2))

    def test_a_socket_that_comes_back_hears_the_end(self):
        first = self.ann.connect()
        prompt_id = self.ann.start(lengthy(), client_id="c")
        first.shutdown()
        socket = self.ann.connect()
        self.gate.set()
        self.assertIn("execution_success", dict(heard(socket, prompt_id)))

    def test_a_free_workers_refusal_is_the_answer(self):
        reply = self.ann.post("/prompt", prompt=chain(plain(side=0), save()))
        self.assertEqual(reply.status_code, 400)
        self.assertEqual(reply.json()["node_errors"]["1"]["class_type"], "EmptyImage")

    def test_a_refusal_that_comes_later_is_an_error_in_history(self):
        self.bob.start(lengthy())
        prompt_id = self.ann.submit(chain(plain(side=0), save()))
        self.gate.set()
        kind, data = self.ann.entry(prompt_id)["status"]["messages"][-1]
        self.assertEqual((kind, data["node_id"]), ("execution_error", "1"))
        self.assertIn("smaller than min", data["exception_message"])

    def half_valid(self):
        spare = {"8": plain(side=0), "9": node("SaveImage", images=["8", 0], filename_prefix="a")}
        return picture(5) | spare

    def test_a_free_worker_says_which_outputs_it_leaves_out(self):
        answer = self.ann.post("/prompt", prompt=self.half_valid()).json()
        self.assertEqual(answer["node_errors"]["8"]["dependent_outputs"], ["9"])
        self.assertEqual(self.ann.color(answer["prompt_id"]), 5)

    def test_outputs_left_out_of_a_prompt_that_waits_are_told_as_they_are_found(self):
        self.bob.start(lengthy())
        answer = self.ann.post("/prompt", prompt=self.half_valid() | {"7": save()}).json()
        self.assertEqual(list(answer["node_errors"]), ["7"])
        self.gate.set()
        self.assertEqual(set(self.ann.entry(answer["prompt_id"])["node_errors"]), {"7", "8"})

    def test_a_failing_node_is_told_with_its_reason(self):
        socket = self.ann.connect()
        graph = chain(plain(), node("Fail", message="no face"), save())
        for caller in (self.ann, Caller(self, self.ann.gateway, self.ann.user, "/numeric")):
            error = dict(heard(socket, caller.submit(graph, client_id="c")))["execution_error"]
            self.assertEqual((error["node_type"], error["exception_message"]), ("Fail", "no face"))
