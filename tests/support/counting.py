"""A worker on real frameworks that notes when each job began and ended, one line a job."""

import hashlib
import time

import flask
from fastapi import FastAPI, Request
from starlette.concurrency import run_in_threadpool

JOB_SECONDS = 0.15


def compute(photo, head_came):
    began = time.time()
    time.sleep(1.5 if photo.startswith(b"slow") else JOB_SECONDS)
    digest = hashlib.sha256(photo).hexdigest()
    with open("jobs.txt", "a") as notes:
        notes.write(f"{digest} {head_came} {began} {time.time()}\n")
    return {"sha256": digest, "padding": "x" * 500_000}


wsgi = flask.Flask(__name__)
asgi = FastAPI()


@wsgi.post("/")
def with_flask():
    head_came, request = time.time(), flask.request
    form = request.mimetype == "multipart/form-data"
    return compute(request.files["photo"].read() if form else request.get_data(), head_came)


@asgi.post("/")
async def with_fastapi(request: Request):
    head_came = time.time()
    form = request.headers.get("content-type", "").startswith("multipart/")
    photo = await (await request.form())["photo"].read() if form else await request.body()
    return await run_in_threadpool(compute, photo, head_came)
