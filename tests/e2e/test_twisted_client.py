"""pytest-twisted tests, which trial ignores. They leave a reactor running, so they sort last."""

import io

import pytest
import pytest_twisted
import treq
from PIL import Image
from twisted.internet.defer import gatherResults

from tests.support.processes import Gateway, uvicorn


@pytest.fixture
def gateway(tmp_path):
    env = {"DEMO_PASSWORD": "demo-password", "DEMO_JOB_SECONDS": "0.3"}
    with uvicorn("demo.worker:app", tmp_path, "--timeout-keep-alive", 2, env=env) as worker:
        check = {"interval_seconds": 0.1, "timeout_seconds": 0.2}
        config = {"workers": [worker.url], "shared_password": "demo-password"}
        with Gateway({**config, "health_check": check}, tmp_path) as running:
            yield running


def upload(gateway, content):
    files = {"image_file": ("face.jpg", io.BytesIO(content))}
    return treq.post(f"{gateway.url}/api/v1/hair/grow-b", files=files, persistent=False)


@pytest_twisted.ensureDeferred
async def test_a_uvicorn_worker_that_blocks_serves_a_queue(gateway):
    photo = io.BytesIO()
    Image.new("RGB", (64, 48)).save(photo, "JPEG")
    for response in await gatherResults([upload(gateway, photo.getvalue()) for _ in range(4)]):
        url = (await response.json())["data"]["hair_growth_image_url"]
        image = await (await treq.get(url, persistent=False)).content()
        assert Image.open(io.BytesIO(image)).size == (64, 48)


@pytest_twisted.ensureDeferred
async def test_its_business_error_passes_on(gateway):
    response = await upload(gateway, b"not a picture")
    assert (response.code, (await response.json())["code"]) == (400, 1001)
