"""Jobs, keys, images and links that a release has stored must keep working.

tests/jobs/format-1 was written by commit f029724, once with SQLite and once with Redis. Never
regenerate it: a new format gets a folder of its own.

A real twistd ran with `settings` and `answer` from this file, and with time.time() moved on to the
year 2200, so that nothing expires. It was sent the REQUESTS in order, each with `Prefer:
respond-async`. The worker hung up on `failed` and never answered `cut-off`, so the rest queued
behind it. After `cancelled` was cancelled, the gateway was killed with SIGKILL. The database
was dumped as SQL, and the keys of Redis that have no expiry as commands for redis-cli.
urls.json has each job's Location, and the image link that the result of `with-image` gave.
"""

import contextlib
import json
import shutil
import sqlite3
import subprocess

from tests.support.case import GatewayCase
from tests.support.keys import bearer, jwt_settings
from tests.support.processes import ROOT
from tests.support.servers import Redis, program
from tests.support.workers import PNG, b64

# Each is named after its body. Those on /own are a user's, and those on /open have no credentials.
REQUESTS = {
    "inline": "/open",
    "with-image": "/open",
    "film": "/open",
    "users": "/own",
    "failed": "/open",
    "cut-off": "/open",
    "queued": "/open",
    "users-queued": "/own",
    "cancelled": "/open",
}
UNFINISHED = ["cut-off", "queued", "users-queued"]
IMAGE, FILM, LANDMARKS = PNG + b"pixels", b"frame " * 400, list(range(700))


def settings(folder, worker):
    route = {"upstream": "gpu", "offload": "suffix"}
    return {
        "upstreams": {"gpu": {"workers": [worker.url], "dispatch": {"per_worker_concurrency": 1}}},
        "routes": [{"path": "/open", "public": True, **route}, {"path": "/own", **route}],
        "jwt": jwt_settings(folder),
        "static_dir": "images",
        "images": {"signing_key": "released-key"},
        "jobs": {"dir": "jobs"},
    }


def answer(call):
    if call.body == b"film":
        call.reply(FILM, kind="video/mp4")
    elif call.body == b"with-image":
        call.reply({"data": {"x_base64": b64(IMAGE), "landmarks": LANDMARKS}})
    else:
        call.reply({"echo": call.body.decode()}, 201, [("X-Model", "v2")])


def credentials(name, user="owner"):
    return bearer(sub=user, exp=10**10) if REQUESTS[name] == "/own" else {}


def send(http, name, body=None, headers=()):
    own = {"Idempotency-Key": f"key-{name}", "X-Style": "bob", **credentials(name)}
    return http.post(f"{REQUESTS[name]}?n=1", content=body or name, headers=own | dict(headers))


class Released:
    def setUp(self):
        super().setUp()
        shutil.copytree(self.fixture, self.folder, copy_function=shutil.copy, dirs_exist_ok=True)
        self.urls = json.loads((self.folder / "urls.json").read_text())
        self.gpu = self.worker(answer)
        self.start({**settings(self.folder, self.gpu), **self.restore()})

    def get(self, name, part=""):
        headers = {"Prefer": "wait=25", **credentials(name)}
        return self.http.get(self.urls[name] + part, headers=headers)

    def runs(self, name):
        return [call for call in self.gpu.calls if call.body == name.encode()]

    def test_finished_jobs_keep_their_status_and_result(self):
        for name in REQUESTS.keys() - UNFINISHED:
            expected = name if name in ("failed", "cancelled") else "done"
            self.assertEqual(self.get(name).json()["status"], expected)
        for name in ("inline", "users"):
            reply = self.get(name, "/result")
            seen = reply.status_code, reply.headers["x-model"], reply.json()
            self.assertEqual(seen, (201, "v2", {"echo": name}))
        film = self.get("film", "/result")
        self.assertEqual((film.headers["content-type"], film.content), ("video/mp4", FILM))
        failed = self.get("failed", "/result")
        self.assertEqual((failed.status_code, failed.json()["success"]), (503, False))
        self.assertEqual(self.get("cancelled", "/result").status_code, 409)

    def test_unfinished_jobs_run_once_as_they_were_sent(self):
        for name in UNFINISHED:
            self.assertEqual(send(self.http, name).json(), {"echo": name})
            self.assertEqual(self.get(name, "/result").json(), {"echo": name})
            (call,) = self.runs(name)
            self.assertEqual((call.method, call.target), ("POST", f"{REQUESTS[name]}?n=1"))
            self.assertEqual(call.headers["x-style"], "bob")
            self.assertEqual(call.headers["x-user-id"], "owner" if credentials(name) else None)
        self.assertEqual(len(self.gpu.calls), len(UNFINISHED))

    def test_a_users_job_and_key_are_still_only_theirs(self):
        other = credentials("users", "other")
        for name in ("users", "users-queued"):
            self.assertEqual(self.http.get(self.urls[name]).status_code, 401)
            self.assertEqual(self.http.get(self.urls[name], headers=other).status_code, 404)
        self.assertEqual(send(self.http, "users", "new", other).json(), {"echo": "new"})

    def test_a_key_replays_an_answer_but_not_a_failure(self):
        for name in ("inline", "users"):
            reply = send(self.http, name)
            self.assertEqual((reply.json(), self.runs(name)), ({"echo": name}, []))
            self.assertEqual(reply.headers["idempotent-replayed"], "true")
            self.assertEqual(send(self.http, name, "another body").status_code, 422)
        for name in ("failed", "cancelled"):
            self.assertEqual(send(self.http, name).json(), {"echo": name})

    def test_an_image_by_its_old_link_and_by_a_new_one(self):
        result = self.get("with-image", "/result").json()["data"]
        self.assertEqual(result["landmarks"], LANDMARKS)
        for url in (self.urls["link"], result["x_url"]):
            reply = self.http.get(url)
            self.assertEqual((reply.headers["content-type"], reply.content), ("image/png", IMAGE))
        forged = self.urls["link"].replace("expires=", "expires=1")
        self.assertEqual(self.http.get(forged).status_code, 403)


class OnSqlite(Released, GatewayCase):
    fixture = ROOT / "tests/jobs/format-1/sqlite"

    def restore(self):
        with contextlib.closing(sqlite3.connect(self.folder / "jobs/jobs.sqlite3")) as database:
            database.executescript((self.folder / "ledger.sql").read_text())
        return {}


class OnRedis(Released, GatewayCase):
    fixture = ROOT / "tests/jobs/format-1/redis"

    def restore(self):
        redis = self.run_process(Redis(self.folder))
        cli = [program("redis-cli"), "-p", str(redis.port)]
        commands = (self.folder / "ledger.redis").read_bytes()
        subprocess.run(cli, input=commands, capture_output=True, check=True)
        return {"redis": redis.url}
