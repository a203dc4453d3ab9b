import pytest

from gateway_service.engines.pool import EnginePool
from tools.support.scripted_engine import ScriptedEngine


@pytest.fixture
async def engine():
    async with ScriptedEngine() as engine:
        yield engine


@pytest.fixture
async def pool(engine):
    async with EnginePool([engine.url]) as pool:
        await pool.describe()
        yield pool
