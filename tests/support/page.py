"""The dashboard in Chromium. One browser serves all the tests of a process."""

import atexit
import functools
import shutil
import tempfile

from tests.support.processes import until
from tests.support.servers import chromium


@functools.cache
def _browser():
    folder = tempfile.mkdtemp(prefix="hairproxy-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    browser = chromium(folder)
    atexit.register(browser.quit)
    return browser


class PageHelpers:
    def open_page(self, fragment="#token=test-admin-token", width=1280):
        self.browser = browser = _browser()
        self.origin = f"http://127.0.0.1:{self.admin_port}"
        screen = {"width": width, "height": 700, "deviceScaleFactor": 1, "mobile": width < 500}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        browser.get(f"{self.origin}/{fragment}")
        self.addCleanup(self._leave_page)

    def _leave_page(self):
        loaded = self.run_script(
            "return performance.getEntriesByType('resource').map(one => one.name)"
        )
        self.run_script("sessionStorage.clear()")
        self.browser.get("about:blank")
        self.assertEqual([one for one in loaded if not one.startswith(self.origin)], [])
        errors = [one for one in self.browser.get_log("browser") if one["level"] == "SEVERE"]
        self.assertEqual([one for one in errors if one["source"] != "network"], [])

    def run_script(self, *arguments):
        return self.browser.execute_script(*arguments)

    def element(self, selector):
        return until(lambda: self.browser.find_elements("css selector", selector), what=selector)[0]

    def text(self, selector):
        script = "const node = document.querySelector(arguments[0]);"
        return self.run_script(
            f"{script} return node?.checkVisibility() ? node.innerText : ''", selector
        )

    def shows(self, selector, *texts):
        for text in texts:
            until(lambda text=text: text in self.text(selector), what=text)

    def button(self, name):
        until(lambda: not self.run_script("return document.body.matches('.acting')"))
        found = self.element(f"button[aria-label='{name}']")
        self.run_script("arguments[0].scrollIntoView({block: 'center'})", found)
        return found

    def confirm(self, name):
        self.button(name).click()
        self.browser.switch_to.alert.accept()

    def look_up(self, text):
        self.element("#wanted").clear()
        self.element("#wanted").send_keys(f"{text}\n")

    def on_screen(self, selector):
        script = "const box = arguments[0].getBoundingClientRect();"
        return self.run_script(
            f"{script} return box.top >= 0 && box.bottom <= innerHeight", self.element(selector)
        )
