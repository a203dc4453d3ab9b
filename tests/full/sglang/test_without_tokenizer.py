"""SGLang with no tokenizer: the oldest as verl starts it, the newest with a key. Streams are incremental."""

import pytest

from gateway_service.errors import InvalidRequest
from tests.engines.adapter import assert_refuses_the_adapter
from tests.engines.contract import HELLO, EngineContract, EngineUnderTest
from tests.engines.support import sample
from tests.full.sglang.install import NEWEST, OLDEST
from tests.full.sglang.servers import sglang

FLAGS = "--skip-tokenizer-init --incremental-streaming-output --api-key secret --admin-api-key admin"


@pytest.fixture(scope="module", params=[NEWEST, OLDEST])
def engine(request):
    is_newest = request.param == NEWEST
    with sglang(*FLAGS.split(), *([] if is_newest else ["--as-verl"]), version=request.param) as url:
        yield EngineUnderTest(url, api_key="secret", admin_key="admin", has_version_spans=is_newest)


class TestWithoutTokenizer(EngineContract):
    async def test_a_stop_string_ends_with_the_token_that_completes_it(self, pool):
        with pytest.raises(InvalidRequest, match=r"`stop`.*--skip-tokenizer-init"):
            await sample(pool, HELLO, stop=("!",))

    async def test_a_grammar_is_refused_by_name(self, pool):
        with pytest.raises(InvalidRequest, match=r"JSON schema.*--skip-tokenizer-init"):
            await sample(pool, HELLO, json_schema={"type": "object"})

    async def test_an_adapter_is_refused_without_lora(self, start_gateway, engine):
        async with start_gateway("smollm2", engine=engine, engine_api_key=engine.api_key) as gateway:
            await assert_refuses_the_adapter(gateway, "policy")
