"""The last vLLM that tells of no abort in a stream, no weight version and no stop string."""

from contextlib import aclosing

import pytest

from tests.engines.adapter import assert_refuses_the_adapter, assert_samples_the_adapter
from tests.engines.contract import STORY, STORY_OPENING, EngineContract
from tests.engines.support import generation, join
from tests.full.vllm.checks import assert_logprobs_agree
from tests.full.vllm.install import OLDER
from tests.full.vllm.servers import WITH_LORA, vllm


@pytest.fixture(scope="module")
def engine():
    with vllm("--logprobs-mode", "processed_logprobs", *WITH_LORA, version=OLDER) as engine:
        yield engine


class TestOlder(EngineContract):
    test_a_weight_update_leaves_one_whole_reply_with_its_versions = None

    async def test_an_aborted_stream_is_resumed_and_has_no_versions(self, engine, pool):
        async with aclosing(
            pool.generate(generation(STORY, temperature=0, max_tokens=40, stream=True))
        ) as stream:
            first = await anext(stream)
            await engine.post("/abort_requests")
            reply = join([first, *[chunk async for chunk in stream]])
        assert (reply.ids[: len(STORY_OPENING)], len(reply.ids)) == (STORY_OPENING, 40)
        assert reply.logprobs == pytest.approx(await pool.score(STORY + reply.ids, len(STORY)), abs=1e-3)
        assert reply.finish.resumed_tokens > 0
        assert reply.finish.weight_versions == []


async def test_recorded_logprobs_agree_with_one_forward_pass(gateway):
    await assert_logprobs_agree(gateway, [0.5])


async def test_an_adapter_is_sampled_only_while_it_is_loaded(engine, gateway, adapters):
    await engine.post("/v1/load_lora_adapter", lora_name="step-1", lora_path=adapters[0].folder)
    await assert_samples_the_adapter(gateway, "step-1", adapters[0])
    await engine.post("/v1/unload_lora_adapter", lora_name="step-1")
    await assert_refuses_the_adapter(gateway, "step-1")
