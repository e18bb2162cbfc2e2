"""What an app in a real browser needs of the edge."""

import threading

from websockets.sync.server import serve

from tests.support.case import GatewayCase
from tests.support.keys import jwt_settings, token
from tests.support.servers import chromium

READ_HEADER = """
    const [url, options, name] = arguments;
    return fetch(url, options).then(async (r) => (await r.text(), [r.status, r.headers.get(name)]));
"""
FIRST_MESSAGE = """
    return new Promise((done) => {
      const socket = new WebSocket(arguments[0]);
      socket.onmessage = (event) => done(event.data);
      socket.onerror = () => done("refused");
    });
"""


def listing(call):
    cached = [("ETag", '"v1"'), ("Cache-Control", "no-cache")]
    if call.headers["if-none-match"]:
        call.start(304, cached, kind=None)
    else:
        call.reply(headers=[*cached, ("X-Total-Count", "7")])


class InABrowser(GatewayCase):
    def setUp(self):
        super().setUp()
        self.browser = chromium(self.folder)
        self.addCleanup(self.browser.quit)
        self.page = self.worker(lambda call: call.reply(b"<title>app</title>", kind="text/html"))
        self.browser.get(self.page.url)

    def test_it_reads_the_upstreams_headers_fresh_and_from_its_cache(self):
        worker = self.worker(listing)
        self.start_edge(worker)
        for mode in ("omit", "include"):
            self.reload(cors={"origins": [self.page.url], "credentials": mode == "include"})

            def read(name, mode=mode, **options):
                url, options = f"{self.gateway.url}/{mode}", {"credentials": mode, **options}
                return self.browser.execute_script(READ_HEADER, url, options, name)

            self.assertEqual(read("x-total-count"), [200, "7"])
            for cache in ("default", "no-cache"):
                self.assertEqual(read("x-total-count", cache=cache), [200, "7"])
                self.assertEqual(worker.calls[-1].headers["if-none-match"], '"v1"')
            if mode == "omit":
                self.assertEqual(read("etag", headers={"If-None-Match": '"v1"'}), [304, '"v1"'])

    def test_its_websocket_sends_the_token_in_the_query(self):
        def greet(socket):
            socket.send(f"{socket.request.headers['x-user-id']} {socket.request.path}")

        server = serve(greet, "127.0.0.1", 0)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        self.addCleanup(server.shutdown)
        self.start(
            {
                "upstreams": {"default": f"http://127.0.0.1:{server.socket.getsockname()[1]}"},
                "routes": [{"path": "/ws", "token_in_query": True}, {"path": "/strict"}],
                "jwt": jwt_settings(self.folder),
            }
        )
        for target, expected in (
            (f"/ws?a=%2f&access_token={token()}&b", "u1 /ws?a=%2f&b"),
            (f"/ws?access_token={token('second')}", "refused"),
            (f"/strict?access_token={token()}", "refused"),
        ):
            url = f"ws://127.0.0.1:{self.gateway.port}{target}"
            self.assertEqual(self.browser.execute_script(FIRST_MESSAGE, url), expected)
