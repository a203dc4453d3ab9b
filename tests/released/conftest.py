import pytest

from tests.released.model import MODEL, TEMPLATE
from tests.released.tree import released_replica
from tools.support.models import model_folder
from tools.support.scripted_engine import ScriptedEngine


@pytest.fixture(scope="package")
async def _released(redis_url):
    flags = ["--model", model_folder(MODEL), "--chat-template", TEMPLATE, "--redis", redis_url]
    async with ScriptedEngine() as engine, released_replica(engine, *flags) as replica:
        yield replica


@pytest.fixture
def released(_released):
    """A replica of the release. It takes a second to start, so the tests share one."""
    engine = _released.engine
    engine.queue.clear()
    engine.log.clear()
    engine.script, engine.version = None, "default"
    return _released


@pytest.fixture
async def current(start_gateway, released, redis_url):
    """A replica of today's code, with the same engine and the same Redis."""
    async with start_gateway(
        MODEL, engine=released.engine, chat_template=TEMPLATE, redis=redis_url
    ) as replica:
        yield replica
