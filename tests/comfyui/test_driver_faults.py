"""The ComfyUI driver when a worker fails, a prompt is stopped or the gateway crashes."""

import json
import signal
import time

import httpx

from tests.comfyui.driver_case import WORKFLOWS, DriverCase, calls_to
from tests.support.comfyui_case import ComfyCase
from tests.support.processes import until
from tests.support.servers import Redis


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
