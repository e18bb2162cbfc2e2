from tests.support.case import GatewayCase
from tests.support.processes import until
from tests.support.servers import chromium
from tests.support.workers import Gate

MARKUP = "/<img/src=x/onerror=window.ran=1>"
BLUE_PIXELS = """
    return [...document.querySelectorAll(arguments[0])].map((canvas) => {
      const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
      return data.some((blue, at) => at % 4 === 2 && blue > data[at - 2] + 100);
    });
"""


class Dashboard(GatewayCase):
    def test_in_a_browser_on_a_phone(self):
        busy, sick = self.worker(gate := Gate()), self.worker()
        sick.on_probe = lambda call: call.reply(status=401)
        self.start_pool(busy, sick, admin=self.admin_settings(), shared_password="pw", jobs={})
        self.post(headers={"X-Request-Id": "long-job", "Prefer": "respond-async"})
        browser = chromium(self.folder)
        self.addCleanup(browser.quit)
        phone = {"width": 375, "height": 700, "deviceScaleFactor": 2, "mobile": True}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)
        origin = f"http://127.0.0.1:{self.admin_port}"

        def shows(text):
            until(lambda: text in browser.find_element("tag name", "body").text, what=text)

        browser.get(origin)
        shows("Admin token")
        browser.find_element("id", "token").send_keys("wrong\n")
        shows("the admin token is wrong")
        browser.find_element("id", "token").send_keys("test-admin-token\n")
        for text in ("1 of 2 workers out", "its password differs", "long-job for", "1 open"):
            shows(text)
        refused = self.raw(MARKUP)
        shows(MARKUP)
        shows(refused.headers["x-request-id"])
        self.assertIsNone(browser.execute_script("return window.ran || document.images[0]"))
        until(lambda: browser.execute_script(BLUE_PIXELS, ".worker canvas") == [True, False], 30)
        shows("not_found 1")
        self.assertLessEqual(browser.execute_script("return document.body.scrollWidth"), 375)

        browser.find_element("css selector", ".worker button").click()
        shows("draining")
        gate.open()
        shows("1 done")
        browser.find_element("css selector", ".worker button").click()
        self.until_health(workers_online=1)
        loaded = browser.execute_script("return performance.getEntriesByType('resource')")
        self.assertTrue(all(one["name"].startswith(origin) for one in loaded))
        errors = [one for one in browser.get_log("browser") if "401" not in one["message"]]
        self.assertEqual([one for one in errors if one["level"] == "SEVERE"], [])
