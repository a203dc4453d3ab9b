import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest

from client_sdk.export import push_weights
from tests.full.sglang.install import NEWEST, OLDEST
from tests.full.trainers.models import ADMIN_KEY, save_tiny_model
from tools.support.processes import ServeProcess

# verl's environment lacks the gateway's libraries.
MAIN_PYTHON = str(Path(__file__).parents[3] / ".venv/bin/python")


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    """Its processor loads without the part for videos, which needs torchvision."""
    from transformers import Qwen3VLProcessor

    folder = str(tmp_path_factory.mktemp("vision"))
    subprocess.run([MAIN_PYTHON, "-m", "tests.full.trainers.vision", folder], check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            Qwen3VLProcessor, "get_attributes", classmethod(lambda _: ["image_processor", "tokenizer"])
        )
        yield folder


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def sglang_url(model):
    """In verl's environment it is the release that verl pins, with no tokenizer, as verl starts it."""
    flags, version = ["--admin-api-key", ADMIN_KEY], NEWEST
    if find_spec("verl"):
        flags, version = [*flags, "--skip-tokenizer-init"], OLDEST
    command = [MAIN_PYTHON, "-m", "tests.full.trainers.serve_sglang", version, model, *flags]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        url = server.stdout.readline().strip()
        assert url, "SGLang did not start."
        yield url


@pytest.fixture
def push(model, sglang_url, tmp_path):
    """Gives SGLang a network's weights. Each test begins with those of `model`."""

    def push(network, version, adapter=None):
        network.save_pretrained(tmp_path / version)
        push_weights(sglang_url, tmp_path / version, version, admin_key=ADMIN_KEY, adapter=adapter)

    push_weights(sglang_url, model, "first", admin_key=ADMIN_KEY)
    return push


@pytest.fixture(scope="session")
async def sglang_gateway(model):
    """The URL of a gateway for `model`, which has no worker until one is added."""
    gateway = ServeProcess("--model", model, "--engine", "none")
    gateway.command[0] = MAIN_PYTHON
    async with gateway:
        yield gateway.url
