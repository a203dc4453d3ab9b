"""A tiny Qwen3-VL on real SGLang."""

from types import SimpleNamespace

import numpy as np
import pytest

from tests.engines.tiny_vision import make_vision_model, picture, row_experts, row_logprobs
from tests.full.sglang.servers import router, sglang
from tests.images.real_engine import ImageChecks
from tests.images.support import image, text
from tools.support.gateway import start_gateway, tool_result, user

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


async def test_a_mixture_routes_the_tokens_of_images_as_transformers_does(tmp_path):
    model = make_vision_model(tmp_path, mixture=True)
    with sglang(FLAG, "--enable-return-routed-experts", model=model) as url:
        async with start_gateway("qwen3_vl", engine=SimpleNamespace(url=url), folder=model) as gateway:
            session = await gateway.session(record=["routed_experts"], sampling={"max_tokens": 8})
            messages = [user([text("What is this?"), image(picture(1, 320, 320))])]
            messages.append(await session.chat(messages))
            await session.chat([*messages, user([image(picture(2, 160, 128))])])
            await session.chat([*messages, tool_result({"id": "1"}, [image(picture(3))])])
            rows = await session.rows()
    assert [(row.num_turns, len(row.images)) for row in rows] == [(2, 2), (2, 2)]
    for row in rows:
        expected = row_experts(model, row)
        assert np.array_equal(np.sort(row.routed_experts), expected)
        assert not np.array_equal(expected[1:], expected[:-1]), "a shift by one token would not show"
        assert np.abs(np.subtract(row_logprobs(model, row), row.response_logprobs)).max() < 1e-3
