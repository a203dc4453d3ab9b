import pytest

from gateway_service.local_engine.process import embedded_engine
from tests.engines.contract import HELLO, HELLO_REPLY, STORY_OPENING, EngineContract, EngineUnderTest
from tests.engines.real_model import RealModelChecks
from tests.engines.scripted_vllm import ScriptedVllm
from tests.engines.support import CONTEXT_LENGTH, real_model
from tools.support.scripted_engine import Scripted, ScriptedEngine

KINDS = {
    "incremental": lambda: ScriptedEngine(CONTEXT_LENGTH, script=play_the_model),
    "cumulative": lambda: ScriptedEngine(CONTEXT_LENGTH, script=play_the_model, incremental=False),
    "vllm": lambda: ScriptedVllm(CONTEXT_LENGTH, script=play_the_model),
}


def play_the_model(body):
    if body.get("input_ids", body.get("token_ids")) != HELLO:
        return Scripted(STORY_OPENING * 30, delay=0.05)
    if stops := body["sampling_params"].get("stop"):
        return Scripted(HELLO_REPLY[:3], stop_string=stops[0])
    return HELLO_REPLY


class TestScripted(EngineContract):
    @pytest.fixture(params=KINDS)
    async def engine(self, request):
        async with KINDS[request.param]() as scripted:
            yield EngineUnderTest(scripted.url)


@pytest.fixture(scope="module")
def embedded():
    with embedded_engine(real_model(), context_length=CONTEXT_LENGTH, threads=1) as url:
        yield url


@pytest.mark.xdist_group("embedded")
class TestEmbedded(EngineContract, RealModelChecks):
    @pytest.fixture
    def engine(self, embedded):
        return EngineUnderTest(embedded)
