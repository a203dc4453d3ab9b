"""vLLM as the docs say to start it."""

import math
import shutil

import pytest

from gateway_service.local_engine.scoring import largest_logprob_gap
from tests.engines.adapter import assert_refuses_the_adapter, assert_samples_the_adapter
from tests.engines.contract import STORY, STORY_OPENING, EngineContract
from tests.engines.real_model import converse
from tests.engines.support import sample
from tests.full.vllm.checks import (
    LONG_QUESTION,
    VllmChecks,
    assert_logprobs_agree,
    shows_processed_in_a_trial,
)
from tests.full.vllm.servers import WITH_LORA, vllm


@pytest.fixture(scope="module")
def engine():
    with vllm("--logprobs-mode", "processed_logprobs", *WITH_LORA) as engine:
        yield engine


class TestProcessed(EngineContract, VllmChecks):
    async def test_recorded_logprobs_agree_with_one_forward_pass(self, gateway):
        await assert_logprobs_agree(gateway, [0, 0.5, 1])


async def test_the_mode_shows_in_a_trial_too(engine):
    assert await shows_processed_in_a_trial(engine)


async def test_under_a_cut_logprobs_are_those_of_the_tokens_that_are_left(pool):
    [uncut] = (await sample(pool, STORY, temperature=0, max_tokens=1, top_logprobs=2)).alternatives
    total = math.log(sum(math.exp(logprob) for _, logprob in uncut))
    left = {token: logprob - total for token, logprob in uncut}
    reply = await sample(pool, STORY, top_k=2, max_tokens=1, top_logprobs=4)
    assert total < -0.01
    assert dict(reply.alternatives[0]) == pytest.approx(left, abs=1e-3)
    assert reply.logprobs == pytest.approx([left[reply.ids[0]]], abs=1e-3)


async def test_a_stream_with_an_interval_loses_nothing(pool):
    reply = await sample(pool, STORY, temperature=0, max_tokens=12, stream=True, stream_interval=5)
    assert reply.ids == STORY_OPENING
    assert reply.logprobs == pytest.approx(await pool.score(STORY + STORY_OPENING, len(STORY)), abs=1e-3)


async def test_an_adapter_is_sampled_only_while_it_is_loaded(engine, gateway, adapters):
    for name in ("step-1", adapters[0].base):
        await assert_refuses_the_adapter(gateway, name)
    await engine.post("/v1/load_lora_adapter", lora_name="step-1", lora_path=adapters[0].folder)
    await assert_samples_the_adapter(gateway, "step-1", adapters[0])
    await engine.post("/v1/unload_lora_adapter", lora_name="step-1")
    await assert_refuses_the_adapter(gateway, "step-1")


async def test_new_weights_under_an_old_name_get_no_old_prefix(engine, gateway, adapters, tmp_path):
    async def gap(adapter, **options):
        session = await gateway.session(adapter="lora", sampling={"max_tokens": 3}, **options)
        return largest_logprob_gap(adapter.merged, [await converse(session, [LONG_QUESTION], stream=False)])

    gaps = []
    for adapter in adapters:
        shutil.copytree(adapter.folder, tmp_path, dirs_exist_ok=True)
        await engine.post("/v1/load_lora_adapter", lora_name="lora", lora_path=str(tmp_path))
        gaps += [await gap(adapter), await gap(adapter, cache_salt="never changed")]
        await engine.post("/v1/unload_lora_adapter", lora_name="lora")
    print("Gaps:", gaps)
    *fresh, stale = gaps
    assert max(fresh) < 1e-3 < stale
