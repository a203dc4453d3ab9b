"""Fixtures import late: the trainers' environments run tests here without the gateway's libraries."""

import os
from functools import cache

import pytest


def pytest_configure():
    """The SDK and the commands read these, so a developer's shell would change what is tested."""
    for name in [name for name in os.environ if name.startswith("GATEWAY_")]:
        del os.environ[name]


@pytest.fixture(scope="session")
def redis_url():
    from tools.support.redis_server import RedisServer

    with RedisServer() as server:
        yield server.url


@pytest.fixture(scope="session")
def start_gateway():
    """`tools.support.gateway.start_gateway`, with each model's codec loaded once for all the tests."""
    from gateway_service.codec import Codec
    from tools.support.gateway import start_gateway

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Codec, "load", cache(Codec.load))
        yield start_gateway


@pytest.fixture
async def gateway(start_gateway, redis_url):
    """Qwen3's tokenizer and template, a scripted engine and real Redis."""
    async with start_gateway("qwen3", redis=redis_url) as gateway:
        yield gateway


@pytest.fixture
async def session(gateway):
    return await gateway.session()
