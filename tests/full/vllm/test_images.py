"""A tiny Qwen3-VL on real vLLM."""

import pytest

from tests.engines.tiny_vision import make_vision_model
from tests.full.vllm.servers import vllm
from tests.images.real_engine import ImageChecks


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_vision_model(tmp_path_factory.mktemp("vision"))


@pytest.fixture(scope="module")
def url(model):
    with vllm(
        "--limit-mm-per-prompt", '{"video": 0}', "--skip-mm-profiling", model=model, vision=True
    ) as engine:
        yield engine.url


class TestWorker(ImageChecks):
    pass
