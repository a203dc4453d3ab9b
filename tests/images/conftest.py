from contextlib import asynccontextmanager
from functools import cache

import pytest

from tools.support.vision import VisionEngine, placeholder_id, vision_folder

MIXTURE_CONFIG = {"num_hidden_layers": 3, "num_experts_per_tok": 2, "num_experts": 64}


@pytest.fixture(scope="package")
def folder_of(tmp_path_factory):
    return cache(lambda like: vision_folder(tmp_path_factory.mktemp(like), like, **MIXTURE_CONFIG))


@pytest.fixture(scope="package")
def start_vision(start_gateway, folder_of, redis_url):
    @asynccontextmanager
    async def start(like="qwen3_vl", *, engine=None, **settings):
        """`engine` holds the options of the scripted one."""
        async with (
            VisionEngine(placeholder_id(like), **engine or {}) as scripted,
            start_replica(scripted, like, **settings) as gateway,
        ):
            yield gateway

    def start_replica(engine, like="qwen3_vl", **settings):
        return start_gateway(like, engine=engine, folder=folder_of(like), redis=redis_url, **settings)

    start.replica = start_replica
    return start


@pytest.fixture(scope="package")
async def shared_gateway(start_vision):
    async with start_vision() as gateway:
        yield gateway


@pytest.fixture
def gateway(shared_gateway):
    shared_gateway.engine.queue.clear()
    shared_gateway.engine.log.clear()
    return shared_gateway
