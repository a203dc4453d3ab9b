"""A real adapter on the embedded engine, started as a user starts it."""

import pytest
import torch

from tests.engines.adapter import assert_refuses_the_adapter, assert_samples_the_adapter, make_adapter
from tests.engines.contract import EngineUnderTest
from tests.engines.support import real_model
from tools.cluster.topology import Cluster
from tools.support.gateway import connect
from tools.support.processes import ServeProcess


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    torch.set_num_threads(1)
    return make_adapter(real_model(), tmp_path_factory.mktemp("adapter"))


async def test_the_engine_command_serves_an_adapter_until_it_is_unloaded(adapter, start_gateway, tmp_path):
    flags = ["--enable-lora", "--lora-paths", f"other={adapter.folder}", f"policy={adapter.folder}"]
    async with Cluster(tmp_path) as cluster:
        url = await cluster.start_cpu_engine("--model", adapter.base, *flags, "--threads", 1)
        engine = EngineUnderTest(url, cluster.key("ENGINE_API_KEY"), cluster.key("ENGINE_ADMIN_API_KEY"))
        async with start_gateway("smollm2", engine=engine, engine_api_key=engine.api_key) as gateway:
            await assert_samples_the_adapter(gateway, "policy", adapter)
            await engine.admin("/unload_lora_adapter", lora_name="policy")
            await assert_refuses_the_adapter(gateway, "policy")


async def test_serve_gives_its_adapters_to_the_engine_that_it_starts(adapter):
    flags = ["--model", adapter.base, "--lora-paths", f"policy={adapter.folder}"]
    async with ServeProcess(*flags, env={"OMP_NUM_THREADS": "1"}) as serve, connect(serve.url) as gateway:
        await assert_samples_the_adapter(gateway, "policy", adapter)
