"""The fastest plain Python peer: aiohttp on uvloop, with orjson, pybase64 and a token cache.

It only forwards, checks a token and offloads images: no queue, health checks, metrics or log.
Run: python aiohttp_tuned.py PORT IMAGE_UPSTREAM SMALL_UPSTREAM FOLDER PUBLIC_KEY_PEM [KEY CERT]
"""

import functools
import ssl
import sys
import uuid
import warnings
from pathlib import Path

import jwt
import orjson
import pybase64
import uvloop
from aiohttp import ClientSession, DummyCookieJar, TCPConnector, web
from cryptography.hazmat.primitives.serialization import load_pem_public_key

PORT, IMAGE_UPSTREAM, SMALL_UPSTREAM, FOLDER, KEY_FILE, *TLS_FILES = sys.argv[1:]
KEY = load_pem_public_key(Path(KEY_FILE).read_bytes())
SESSION = web.AppKey("session", ClientSession)


@functools.cache
def verify(header):
    return jwt.decode(header[7:], KEY, algorithms=["RS256"])


def offload(node):
    if isinstance(node, list):
        return [offload(item) for item in node]
    if not isinstance(node, dict):
        return node
    result = {}
    for key, value in node.items():
        if key.endswith("_base64") and value:
            name = f"{uuid.uuid4()}.png"
            Path(FOLDER, name).write_bytes(pybase64.b64decode(value, validate=True))
            result[key.removesuffix("_base64") + "_url"] = f"https://x/static/annotations/{name}"
        else:
            result[key] = offload(value)
    return result


async def small(request):
    added = {
        "x-user-id": verify(request.headers["authorization"])["sub"],
        "x-request-id": str(uuid.uuid4()),
    }
    async with request.app[SESSION].get(
        SMALL_UPSTREAM + request.path, headers={**request.headers, **added}
    ) as reply:
        return web.Response(body=await reply.read(), content_type="application/json")


async def images(request):
    async with request.app[SESSION].post(
        IMAGE_UPSTREAM + request.path, data=await request.read()
    ) as reply:
        body = orjson.dumps(offload(orjson.loads(await reply.read())))
    return web.Response(body=body, content_type="application/json")


async def session(app):
    async with ClientSession(connector=TCPConnector(limit=0), cookie_jar=DummyCookieJar()) as s:
        app[SESSION] = s
        yield


warnings.simplefilter("ignore", ResourceWarning)
app = web.Application(client_max_size=1 << 26)
app.cleanup_ctx.append(session)
app.add_routes(
    [
        web.get("/api/v1/small", small),
        web.post("/api/v1/hair/grow", images),
        web.static("/static/annotations", FOLDER),
    ]
)
tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER) if TLS_FILES else None
if tls:
    tls.load_cert_chain(*reversed(TLS_FILES))
web.run_app(
    app,
    ssl_context=tls,
    host="127.0.0.1",
    port=int(PORT),
    access_log=None,
    print=None,
    loop=uvloop.new_event_loop(),
)
