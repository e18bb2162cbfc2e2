"""A stand-in for a GPU worker. It runs no model: it draws fixed guide lines on the upload.

Run it with: DEMO_PASSWORD=... uvicorn demo.worker:app
"""

import base64
import hmac
import io
import os
import time
import uuid
from collections.abc import Callable

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from PIL import Image, ImageDraw, ImageOps
from starlette.datastructures import UploadFile

PASSWORD = os.environ["DEMO_PASSWORD"]
JOB_SECONDS = float(os.environ.get("DEMO_JOB_SECONDS", 1))
NOTICE = "stand-in worker: no model ran, and the figures are fixed"
THIRDS = {"hairline": 0.2, "brows": 0.4, "nose": 0.6, "chin": 0.8}

app = FastAPI(openapi_url=None)


def answer(request: Request, code: int, message: str, data: object, status: int) -> JSONResponse:
    request_id = request.headers.get("x-request-id", str(uuid.uuid4()))
    body = {"code": code, "message": message, "request_id": request_id, "data": data}
    return JSONResponse(body, status)


def drawn(photo: Image.Image, hairline: float = THIRDS["hairline"]) -> str:
    picture = photo.copy()
    width, height = picture.size
    pen, thickness = ImageDraw.Draw(picture), max(2, width // 200)
    for name, level in {**THIRDS, "hairline": hairline}.items():
        pen.line([(0, height * level), (width, height * level)], "red", thickness)
        pen.text((6, height * level + 4), name, "red", font_size=max(12, width // 30))
    pen.line([(width / 2, 0), (width / 2, height)], "blue", thickness)
    pen.text((6, 6), "stand-in worker", "black", font_size=max(12, width // 30))
    png = io.BytesIO()
    picture.save(png, "PNG")
    return base64.b64encode(png.getvalue()).decode()


JOBS: dict[str, Callable[[Image.Image], object]] = {
    "face/measure": lambda photo: {"levels": THIRDS, "annotated_image_base64": drawn(photo)},
    "face/features": lambda photo: {"width": photo.width, "height": photo.height, "shape": "oval"},
    "hair/grow": lambda photo: {
        "results": [
            {"image_base64": drawn(photo), "grown_image_base64": drawn(photo, level)}
            for level in (0.24, 0.28)
        ]
    },
    "hair/grow-b": lambda photo: {"hair_growth_image_base64": drawn(photo, 0.26)},
    "hairline/generate": lambda photo: {
        "hairline_images": [{"image_base64": drawn(photo, level)} for level in (0.16, 0.2, 0.24)]
    },
}


def knows_password(request: Request) -> bool:
    given = request.headers.get("x-internal-token", "")
    return hmac.compare_digest(given.encode(), PASSWORD.encode())


@app.get("/health")
async def health(request: Request) -> JSONResponse:
    return JSONResponse({"message": NOTICE}, 200 if knows_password(request) else 401)


@app.post("/api/v1/{job:path}")
async def run(job: str, request: Request) -> JSONResponse:
    if not knows_password(request):
        return JSONResponse({"detail": "wrong X-Internal-Token"}, 401)
    if job not in JOBS:
        return JSONResponse({"detail": "not found"}, 404)
    async with request.form() as form:
        upload = next((one for one in form.values() if isinstance(one, UploadFile)), None)
        try:
            opened = Image.open(io.BytesIO(await upload.read() if upload else b""))
            photo = ImageOps.exif_transpose(opened).convert("RGB")
        except (OSError, Image.DecompressionBombError):
            return answer(request, 1001, "send a picture as a multipart file", None, 400)
    photo.thumbnail((1024, 1024))
    time.sleep(JOB_SECONDS)  # It blocks, as many real workers do while they compute.
    return answer(request, 0, NOTICE, JOBS[job](photo), 200)
