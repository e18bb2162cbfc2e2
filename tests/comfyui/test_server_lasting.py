"""The pooled server over a kill, in a fleet, and with workers that differ or fail."""

from tests.comfyui.callers import ROUTES, Caller, from_file, heard, lengthy, picture
from tests.support.comfyui_case import ComfyCase
from tests.support.keys import jwt_settings
from tests.support.processes import until
from tests.support.servers import Redis


class Lasting(ComfyCase):
    def gateway_for(self, workers, **config):
        return self.start_comfy(workers, ROUTES, jwt=jwt_settings(self.folder), **config)

    def test_prompts_uploads_and_history_survive_a_kill(self):
        worker = self.stand_in()
        ann = Caller(self, self.gateway_for([worker]))
        ann.upload(2)
        ann.entry(done := ann.submit(picture(1)))
        worker.gate.clear()
        running, waiting = ann.start(lengthy(3)), ann.submit(picture(4), client_id="c")
        self.gateway.kill()
        self.gateway.start()
        socket = ann.connect()
        worker.gate.set()
        heard(socket, waiting)
        prompts = (done, ann.submit(from_file("a.png")), running, waiting)
        self.assertEqual([ann.color(one) for one in prompts], [1, 2, 3, 4])

    def test_any_instance_of_a_fleet_serves_any_call(self):
        worker, redis = self.stand_in(), self.run_process(Redis(self.folder))
        here = Caller(self, self.gateway_for([worker], redis=redis.url))
        there = Caller(self, self.gateway_for([worker], redis=redis.url), here.user)
        socket = there.connect()
        there.upload(6)
        messages = heard(socket, prompt_id := here.submit(from_file("a.png"), client_id="c"))
        self.assertIn("execution_start", dict(messages))
        self.assertEqual(there.color(prompt_id), 6)
        worker.gate.clear()
        running = here.start(lengthy(), client_id="c")
        until(lambda: there.queue() == [[running], []])
        there.post("/interrupt")
        self.assertIn("execution_interrupted", dict(heard(socket, running)))

    def test_a_node_that_only_one_worker_has_can_be_used(self):
        lacking, having = self.stand_in(), self.stand_in()
        lacking.node_names.remove("Slow")
        ann = Caller(self, self.gateway_for([lacking, having]))
        self.until_health(workers_online=2)
        self.assertEqual(ann.color(ann.submit(lengthy(8))), 8)

    def test_no_prompt_is_taken_until_a_worker_has_described_its_nodes(self):
        worker = self.stand_in()
        worker.before = lambda call: call.path == "/object_info" and not call.reply(b"[]")
        ann = Caller(self, self.gateway_for([worker]))
        self.assertEqual(ann.post("/prompt", prompt=picture()).status_code, 503)
        worker.before = lambda call: False
        until(lambda: ann.post("/prompt", prompt=picture()).status_code == 200)

    def test_system_stats_fail_once_every_worker_is_gone(self):
        worker = self.stand_in()
        ann = Caller(self, self.gateway_for([worker]))
        ann.get("/system_stats")
        worker.before = lambda call: not call.reply(b"", 502)
        until(lambda: ann.call("GET", "/system_stats").status_code == 503)

    def test_an_upload_expires_and_its_file_is_removed(self):
        ann = Caller(self, self.gateway_for([self.stand_in()], jobs={"keep_seconds": 0.3}))
        ann.upload(1)
        (file,) = (self.folder / "state").glob("*.input")
        self.assertEqual(file.stat().st_mode & 0o777, 0o600)
        until(lambda: ann.view(filename="a.png", type="input").status_code == 404)
        self.gateway.stop()
        self.gateway.start()
        until(lambda: not file.exists())


class AddedByReload(ComfyCase):
    def test_a_gateway_that_had_no_comfyui_serves_one(self):
        (server,) = self.servers()
        self.start_edge(self.worker(), jobs={})
        upstreams = {"comfy": {"kind": "comfyui", "workers": [server.url]}}
        self.reload(upstreams=upstreams, routes=[{"prefix": "/", "upstream": "comfy"}])
        caller = Caller(self, self.gateway)
        until(lambda: self.http.get("/object_info/SaveImage").is_success)
        self.assertEqual(caller.color(caller.submit(picture(7))), 7)
