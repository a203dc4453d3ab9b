import pytest

from client_sdk import GatewayClient
from gateway_service.stores.redis import open_redis


@pytest.fixture(scope="package")
async def gateway(start_gateway, redis_url):
    async with start_gateway("qwen3", redis=redis_url) as gateway:
        yield gateway


@pytest.fixture(scope="package")
async def store(redis_url):
    async with open_redis(redis_url) as store:
        yield store


@pytest.fixture
async def client(gateway):
    async with GatewayClient(gateway.url) as client:
        yield client
