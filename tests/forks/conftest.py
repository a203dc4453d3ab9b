import pytest

from tests.forks.agents import Agent


@pytest.fixture(scope="package")
async def gateway(start_gateway, redis_url):
    async with start_gateway("qwen3", redis=redis_url) as gateway:
        yield gateway


@pytest.fixture
def agent(session):
    return Agent(session)
