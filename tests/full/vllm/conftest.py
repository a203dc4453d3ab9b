import pytest

from gateway_service.engines.pool import EnginePool
from tests.engines.adapter import make_adapter
from tests.engines.support import real_model


@pytest.fixture
async def gateway(start_gateway, engine):
    async with start_gateway("smollm2", engine=engine) as gateway:
        yield gateway


@pytest.fixture
async def pool(engine):
    async with EnginePool([engine.url]) as pool:
        yield pool


@pytest.fixture(scope="session")
def adapters(tmp_path_factory):
    return [make_adapter(real_model(), tmp_path_factory.mktemp("adapter"), seed) for seed in range(2)]
