import pytest


@pytest.fixture(scope="package")
async def shared_gateway(start_gateway, redis_url):
    async with start_gateway("qwen3", redis=redis_url) as gateway:
        yield gateway


@pytest.fixture
def gateway(shared_gateway):
    """One gateway for all these tests, which differ only in what they send."""
    shared_gateway.engine.queue.clear()
    shared_gateway.engine.log.clear()
    return shared_gateway
