"""A tiny Qwen3-VL on real SGLang."""

from types import SimpleNamespace

import pytest

from tests.engines.tiny_vision import make_vision_model, picture
from tests.full.sglang.servers import router, sglang
from tests.images.real_engine import ImageChecks
from tests.images.support import image
from tools.support.gateway import start_gateway, user

FLAG = "--enable-token-space-processor"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_vision_model(tmp_path_factory.mktemp("vision"))


@pytest.fixture(scope="module")
def worker(model):
    with sglang(FLAG, model=model) as url:
        yield url


class TestWorker(ImageChecks):
    @pytest.fixture
    def url(self, worker):
        return worker


async def test_a_router_cannot_tell_which_ids_were_run(worker, model):
    with router(worker) as url:
        async with start_gateway("qwen3_vl", engine=SimpleNamespace(url=url), folder=model) as gateway:
            response = await (await gateway.session()).ask([user([image(picture(1))])])
    assert (response.status, "the workers' own URLs" in response.error["message"]) == (400, True)


async def test_without_the_flag_the_model_serves_text_only(model):
    with sglang(model=model) as url:
        async with start_gateway("qwen3_vl", engine=SimpleNamespace(url=url), folder=model) as gateway:
            session = await gateway.session(sampling={"max_tokens": 2})
            response = await session.ask([user([image(picture(1))])])
            assert (response.status, FLAG in response.error["message"]) == (400, True)
            assert (await session.ask([user("Hi")])).status == 200
