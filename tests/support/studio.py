"""One FastAPI app, with and without knowledge of the prefix that the gateway strips."""

from fastapi import FastAPI, Request
from fastapi.responses import RedirectResponse


def make(**options):
    app = FastAPI(**options)

    @app.get("/files/")
    def files():
        return "files"

    @app.get("/studio/")
    def namesake():
        return "namesake"

    @app.get("/by-name")
    def by_name(request: Request):
        return RedirectResponse(request.url_for("files"))

    @app.get("/by-path")
    def by_path():
        return RedirectResponse("/files/")

    return app


plain, rooted = make(), make(root_path="/studio")
