"""What etc/ holds, tried with the programs that read it, and the demo."""

import io
import json
import re
import signal
import subprocess
import sys

import httpx
from PIL import Image

from hairproxy.config.load import WORKER_PATHS
from hairproxy.config.schema import Limits
from hairproxy.http import connection, parsing
from hairproxy.observe.metrics import SECONDS
from tests.support.case import GROW, GatewayCase
from tests.support.keys import Authority
from tests.support.processes import BIN, ROOT, Process, free_port, until
from tests.support.servers import chromium, program
from tests.support.workers import b64, envelope, picture

# Notes all that the demo's cards show, and cancels the first job that has to wait.
WATCH_THE_CARDS = """
    window.seen = [];
    window.busy = () => document.querySelector("progress:not([hidden])");
    new MutationObserver((changes) => {
      for (const { target } of changes.filter(({ target }) => target.matches(".state"))) {
        const card = target.closest("li");
        seen.push([card.querySelector("img").alt, target.textContent]);
        if (seen.findIndex(([, state]) => state.startsWith("Place")) === seen.length - 1) {
          card.querySelector("button").click();
        }
      }
    }).observe(document.querySelector("ul"), { childList: true, subtree: true });
"""


class Nginx(GatewayCase):
    site = (ROOT / "etc/nginx-site.conf").read_text()

    def in_front(self):
        """Return a client of the site, which is not the default server of its port."""
        nginx, ca, port = program("nginx"), Authority(self.folder), free_port()
        key, chain = ca.issue("nginx", "localhost")
        site = self.site.replace(":8080", f":{self.gateway.port}")
        site = site.replace("n 443", f"n 127.0.0.1:{port}").replace("e hair.example", "e localhost")
        site = re.sub(r"\S+privkey.pem", key, re.sub(r"\S+fullchain.pem", chain, site))
        other = f"listen 127.0.0.1:{port} ssl default_server; ssl_reject_handshake on;"
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        temp = "".join(f"{kind}_temp_path {self.folder}/{kind};" for kind in kinds)
        (self.folder / "nginx.conf").write_text(
            f"daemon off; master_process off; pid {self.folder}/pid; error_log stderr; events {{}}"
            f"http {{ access_log off; {temp} server {{ {other} }}\n{site} }}"
        )
        command = [nginx, "-e", "stderr", "-c", self.folder / "nginx.conf"]
        self.run_process(Process(command, self.folder, port))
        self.ca, self.origin = ca, f"https://localhost:{port}"
        client = httpx.Client(base_url=self.origin, verify=ca.client_context(), timeout=60)
        self.addCleanup(client.close)
        return client

    def curl(self, version, *arguments):
        """Return the status. Unlike httpx, curl speaks HTTP/2 and takes a large head."""
        command = [program("curl"), "-s", f"--http{version}", "--cacert", self.ca.file, "-D", "-"]
        ran = subprocess.run([*command, *arguments, self.origin], capture_output=True, text=True)
        self.assertTrue(ran.stdout.startswith(f"HTTP/{version}"), ran)
        return int(ran.stdout.split()[1])

    def test_uploads_images_and_forwarding_headers(self):
        worker = self.worker(lambda call: call.reply(envelope({"x_base64": b64(picture())})))
        self.start_pool(worker, metrics=True)
        client = self.in_front()
        forged = {"X-Forwarded-For": "192.0.2.1", "X-Forwarded-Host": "forged", "Forwarded": "x"}
        url = client.post(GROW, content=bytes(64 << 20), headers=forged).json()["data"]["x_url"]
        self.assertTrue(url.startswith(self.origin) and client.get(url).is_success)
        self.assertEqual(client.get("/metrics").status_code, 404)
        self.assertEqual(client.post(GROW, content=bytes((64 << 20) + 1)).json()["code"], 1007)
        self.assertNotRegex(str(worker.calls[0].headers), r"192\.0\.2|forged|Forwarded:")

    def test_a_requests_head_is_the_gateways_to_refuse(self):
        self.start_edge(self.worker())
        client = self.in_front()
        for version in ("1.1", "2"):
            self.assertEqual(self.curl(version, "-H", f"Authorization: Bearer {'a' * 60_000}"), 200)
        reply = client.get("/", headers={"Authorization": "a" * parsing.MAX_HEAD_BYTES})
        self.assertError(reply, 431, "GW_REQUEST_TOO_LARGE")

    def test_any_reply_head_that_the_gateway_takes(self):
        large = [(f"X-{n}", "a" * (connection.MAX_HEAD_BYTES // 8 - 30)) for n in range(8)]
        self.start_edge(self.worker(lambda call: call.reply(headers=large)))
        self.in_front()
        self.assertEqual(self.curl("1.1"), 200)

    def test_it_outwaits_a_silent_tunnel(self):
        seconds = int(re.search(r"proxy_read_timeout (\d+)s", self.site)[1])
        self.assertGreater(seconds, Limits().tunnel_idle_seconds)


class Etc(GatewayCase):
    def run_ok(self, *command):
        ran = subprocess.run(command, cwd=self.folder, capture_output=True, text=True)
        self.assertEqual(ran.returncode, 0, ran.stdout + ran.stderr)
        return ran.stdout + ran.stderr

    def test_alert_rules_parse_and_name_real_metrics(self):
        rules = ROOT / "etc/alerts.yml"
        self.assertIn("SUCCESS", self.run_ok(program("promtool"), "check", "rules", rules))
        self.start_pool(self.worker(), admin=self.admin_settings())
        self.post()
        exposed = self.admin("GET", "/metrics").text
        for name in set(re.findall(r"hairproxy_\w+", rules.read_text())) - {"hairproxy_redis_up"}:
            self.assertRegex(exposed, rf"\b{name}\b")

    def test_every_threshold_on_a_histogram_is_a_bucket_edge(self):
        rules = (ROOT / "etc/alerts.yml").read_text()
        expressions = re.findall(r"expr:(.*?)\n +(?:for|labels):", rules, re.DOTALL)
        on_buckets = [one for one in expressions if "_bucket" in one]
        self.assertTrue(on_buckets)
        for expression in on_buckets:
            edges = re.findall(r'le="([\d.]+)"', expression)
            edges = edges or re.findall(r"[<>]=? *([\d.]+)", expression)
            self.assertTrue(edges and set(map(float, edges)) <= set(SECONDS), expression)

    def test_systemd_units(self):
        for unit in (ROOT / "etc/systemd").iterdir():
            (self.folder / unit.name).write_text(
                unit.read_text().replace("/opt/hairproxy/bin", str(BIN))
            )
        units = ["./hairproxy.service", "./hairproxy.socket", "./hairproxy@1.service"]
        self.assertNotIn("hairproxy", self.run_ok(program("systemd-analyze"), "verify", *units))


class Demo(GatewayCase):
    def start_demo(self, job_seconds):
        env = {"DEMO_JOB_SECONDS": str(job_seconds), "PYTHONPATH": str(ROOT)}
        demo = Process([sys.executable, "-m", "demo"], self.folder, env=env).start(wait=False)
        self.addCleanup(demo.stop)
        until(lambda: "Ctrl-C" in demo.log, 60)
        return demo

    def test_its_page_follows_pictures_through_the_queue(self):
        browser = chromium(self.folder)
        self.addCleanup(browser.quit)
        origin = re.search(r"Page: (\S+)", self.start_demo(0.6).log)[1]
        browser.get(origin)
        browser.execute_script(WATCH_THE_CARDS)
        Image.new("RGB", (64, 48)).save(photo := self.folder / "<img src=x>.png")
        (text := self.folder / "text.png").write_text("no picture")
        for file, times in ((text, 1), (photo, 2)):
            browser.find_element("name", "photo").send_keys(str(file))
            browser.execute_script("document.forms[0].requestSubmit();" * times)

        until(lambda: browser.execute_script("return !busy()"), 60)
        seen = browser.execute_script("return seen")
        cards = [card.text.splitlines() for card in browser.find_elements("tag name", "li")]
        self.assertIn("Failed: the field photo takes a picture", cards[0][1])
        ends = [[photo.name, state] for state in ("Cancelled", "Done")]
        self.assertEqual(sorted(cards[1:]), ends)
        self.assertRegex(str(seen), r"Place [12] in the queue")
        self.assertTrue(any(one == "Preview" and state.endswith("%") for one, state in seen), seen)
        widths = "return [...document.querySelectorAll('[alt=Result]')].map(i => i.naturalWidth)"
        until(lambda: browser.execute_script(widths) == [768])
        loaded = browser.execute_script("return performance.getEntriesByType('resource')")
        self.assertTrue(all(one["name"].startswith(origin) for one in loaded))

    def test_its_printed_commands_work_and_ctrl_c_stops_everything(self):
        program("curl")
        demo = self.start_demo(0)

        def run(command):
            return json.loads(subprocess.check_output(command, shell=True))

        plain, token, guarded = re.findall(r"^  (curl .*|TOKEN=.*)", demo.log, re.MULTILINE)
        reply = run(plain)
        self.assertIn("stand-in", reply["message"])
        image = Image.open(io.BytesIO(httpx.get(reply["data"]["annotated_image_url"]).content))
        self.assertEqual(image.getpixel((image.width - 5, int(image.height * 0.4))), (255, 0, 0))
        self.assertEqual(len(run(f"{token}; {guarded}")["data"]["hairline_images"]), 3)
        self.assertEqual(run(guarded)["code"], 1007)
        for path in WORKER_PATHS[1:-1]:
            reply = run(plain.replace(WORKER_PATHS[0], path))
            self.assertEqual((reply["code"], "_base64" in str(reply)), (0, False))
        self.assertIn(
            "<title>hairproxy", httpx.get(re.search(r"Dashboard: (\S+)", demo.log)[1]).text
        )
        children = demo.info.children()
        demo.signal(signal.SIGINT)
        self.assertEqual(demo.child.wait(30), 0)
        self.assertEqual([one.is_running() for one in children], [False] * 5)
