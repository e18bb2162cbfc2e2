"""Real FastAPI behind a stripped prefix."""

from tests.support.case import GatewayCase
from tests.support.processes import uvicorn


class FastApi(GatewayCase):
    def serve(self, app, *arguments):
        server = self.run_process(uvicorn(f"tests.support.studio:{app}", self.folder, *arguments))
        self.start_edge(server, route={"prefix": "/studio", "strip_prefix": True})

    def assertLands(self, path, expected):
        reply = self.http.get(path, follow_redirects=True)
        self.assertEqual((str(reply.url), reply.status_code), (self.gateway.url + expected, 200))

    def assertRedirectsWork(self):
        for path in ("files", "by-name", "by-path"):
            self.assertLands(f"/studio/{path}", "/studio/files/")

    def test_without_a_root_path(self):
        self.serve("plain")
        self.assertRedirectsWork()
        self.assertLands("/studio/studio", "/studio/studio/")

    def test_with_the_apps_root_path(self):
        self.serve("rooted")
        self.assertRedirectsWork()

    def test_with_uvicorns_root_path(self):
        self.serve("plain", "--root-path", "/studio")
        self.assertRedirectsWork()
        self.assertLands("/studio/studio", "/studio/studio/")
