"""The dashboard, in a real browser."""

import sqlite3
import time
from contextlib import closing

from selenium.webdriver import ActionChains

from hairproxy.usage.rows import day_of
from tests.e2e.test_fleet import FleetCase
from tests.e2e.test_jobs import JobHelpers
from tests.support.case import GROW, GatewayCase
from tests.support.customers import ACME, BOLT, clients
from tests.support.keys import bearer, jwt_settings
from tests.support.page import PageHelpers
from tests.support.processes import until
from tests.support.workers import Call, Gate

MARKUP = "<img/src=x/onerror=window.ran=1>"


class Dashboard(PageHelpers, JobHelpers, GatewayCase):
    def test_signing_in_and_out(self):
        token = "tö+k&en"
        self.start_pool(self.worker(), admin={**self.admin_settings(), "token": token})
        self.open_page("")
        self.element("#token").send_keys("\u201ccurly\u201d\n")
        self.shows("#login", "Admin token", "the admin token is wrong")
        self.element("#token").send_keys(f"{token}\n")
        self.shows("#problems", "No problem found")
        self.element("#sign-out").click()
        self.shows("#login", "Admin token")
        self.assertNotIn("127.0.0.1", self.browser.page_source)
        self.browser.get(f"{self.origin}/#token={token}")
        self.shows("#problems", "No problem found")
        self.assertEqual(self.browser.current_url, f"{self.origin}/")

    def test_what_is_wrong_is_on_a_phones_first_screen_and_a_lost_gateway_is_too(self):
        workers = [self.worker() for _ in range(12)]
        check = {"interval_seconds": 0.3, "unhealthy_threshold": 1}
        upstreams = {
            name: {"workers": [one.url for one in workers[at::3]], "health_check": check}
            for at, name in enumerate("abc")
        }
        routes = [{"prefix": f"/{name}", "upstream": name} for name in upstreams]
        (dead := workers[-1]).stop()
        self.start({"upstreams": upstreams, "routes": routes, "admin": self.admin_settings()})
        self.open_page(width=375)
        self.shows("#problems", "1 fault", f"c: {dead.url} is down")
        self.assertTrue(self.on_screen("#problems"))
        self.assertLessEqual(self.run_script("return document.documentElement.scrollWidth"), 375)

        ActionChains(self.browser, 0).double_click(self.button(f"Drain {dead.url}")).perform()
        self.shows("#problems", f"{dead.url} is drained and down: ", "refused")
        self.assertEqual(self.button(f"Resume {dead.url}").accessible_name, f"Resume {dead.url}")
        self.assertNotIn("is resumed", self.gateway.log)

        self.gateway.kill()
        self.button(f"Drain {workers[8].url}").click()
        self.shows("#banners", f"Draining {workers[8].url} failed", "Not live", " s old")
        self.assertEqual((self.on_screen("#banners"), self.on_screen("h1")), (True, False))

    def test_who_waits_and_what_happened_all_as_text(self):
        gpu, quota = self.worker(gate := Gate()), {"quota": {"gpu_seconds_per_day": 500}}
        self.start_pool(
            gpu,
            admin=self.admin_settings(),
            jobs={},
            clients=clients(acme=quota),
            jwt=jwt_settings(self.folder),
        )
        self.submit(headers={**ACME, "X-Request-Id": "long-job"})
        jobs = [self.submit(headers=bearer(sub=MARKUP)) for _ in range(3)]
        refused = self.raw(f"/{MARKUP}")
        self.open_page()
        self.shows("#problems", "Work is queueing: 3 waiting")
        self.shows("#waiting", f"user:{MARKUP}\tdefault\t3", f"running on {gpu.url}")
        self.shows("#failures", MARKUP, refused.headers["x-request-id"])

        self.run_script(
            "getSelection().selectAllChildren(arguments[0])", self.element(".worker code")
        )
        before = self.text(".worker")
        until(lambda: self.text(".worker") != before)
        self.assertEqual(self.run_script("return String(getSelection())"), "long-job")

        name = jobs[1].removeprefix("/jobs/")[:12]
        self.confirm(f"Cancel job {name}")
        self.shows("#banners", f"Job {name} is cancelled")
        self.assertEqual(self.status(jobs[1], bearer(sub=MARKUP))["status"], "cancelled")
        self.assertNotRegex(self.browser.page_source, "|".join(job[6:] for job in jobs))

        gate.open()
        self.shows("#waiting", "Nobody")
        self.look_up("long-job")
        self.shows("#found", "200 ok", "202 accepted", "acme", gpu.url, "Attempts", "Wait")
        self.shows("#upstreams", "computing", "One more GPU would")
        with closing(sqlite3.connect(self.folder / "state" / "usage.sqlite3")) as db, db:
            row = day_of(time.time()) - 2, "bolt", GROW, 7, 1234, 0
            db.execute("INSERT INTO usage VALUES (?, ?, ?, ?, ?, ?)", row)
        self.browser.refresh()
        self.shows("#usage", "acme", "% of 500 s", f"user:{MARKUP}", "bolt", "1,234 s\n7 requests")

        # The first sample is at most five seconds away.
        self.shows("#failures", "not_found 1")
        width = "return document.querySelector('#failures path').getBoundingClientRect().width"
        self.assertGreater(self.run_script(width), 50)
        self.assertRegex(self.text("#failures .axis"), r"\d\d:\d\d:\d\d")
        plot = self.element("[data-plot='default Queue length']")
        self.run_script("arguments[0].scrollIntoView({block: 'center'})", plot)
        edge = plot.size["width"] // 2 - 3
        ActionChains(self.browser, 0).move_to_element_with_offset(plot, edge, 0).perform()
        self.assertRegex(until(lambda: self.text(".tip")), r"\d\d:\d\d:\d\d · \d")
        self.assertIsNone(self.run_script("return window.ran || document.images[0]"))


class Fleet(PageHelpers, FleetCase):
    def test_one_page_covers_every_instance(self):
        gpu = self.worker(lambda call: call.reply({}, 422))
        config = {"jobs": {}, "clients": clients(), "dispatch": {"request_timeout_seconds": 0.5}}
        other, _ = self.fleet(gpu, **config)
        other.http.post(GROW, headers={**BOLT, "X-Request-Id": "elsewhere"})
        gpu.handler = Gate()
        other.http.post(GROW, headers=BOLT)
        gpu.handler = Call.reply
        jobs = [self.submit(headers=ACME, through=one) for one in (other, other, self.gateway)]
        self.open_page()
        self.shows("#problems", "No worker takes work: 1 stuck. 3 waiting")
        self.shows("#waiting", "acme\tdefault\t3")
        self.look_up("elsewhere")
        self.shows("#found", "422, the worker's own answer", "bolt")

        self.look_up(jobs[0].removeprefix("/jobs/"))
        self.shows("#found", "queued")
        self.confirm(f"Cancel job {jobs[0][6:18]}")
        self.shows("#found", "cancelled")
        self.confirm(f"Free the stuck slots of {gpu.url}")
        self.shows("#banners", "Freed 1 slot")
        self.assertEqual([self.result(job, ACME).status_code for job in jobs], [409, 200, 200])

        self.redis.kill()
        self.shows("#problems", "Redis is down")
