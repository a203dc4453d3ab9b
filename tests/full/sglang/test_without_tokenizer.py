"""SGLang as verl starts it, here with incremental streams and a key."""

import pytest

from gateway_service.errors import InvalidRequest
from tests.engines.contract import HELLO, EngineContract, EngineUnderTest
from tests.engines.support import sample
from tests.full.sglang.servers import sglang

FLAGS = "--skip-tokenizer-init --incremental-streaming-output --api-key secret --admin-api-key admin"


@pytest.fixture(scope="module")
def engine():
    with sglang(*FLAGS.split()) as url:
        yield EngineUnderTest(url, api_key="secret", admin_key="admin")


class TestWithoutTokenizer(EngineContract):
    async def test_a_stop_string_ends_with_the_token_that_completes_it(self, pool):
        with pytest.raises(InvalidRequest, match=r"`stop`.*--skip-tokenizer-init"):
            await sample(pool, HELLO, stop=("!",))

    async def test_a_grammar_is_refused_by_name(self, pool):
        with pytest.raises(InvalidRequest, match=r"JSON schema.*--skip-tokenizer-init"):
            await sample(pool, HELLO, json_schema={"type": "object"})
