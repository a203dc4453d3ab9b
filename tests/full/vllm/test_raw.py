"""vLLM with its default logprobs, and told to answer to any model's name."""

import pytest

from tests.engines.contract import EngineContract
from tests.full.vllm.checks import VllmChecks, assert_logprobs_agree, shows_processed_in_a_trial
from tests.full.vllm.servers import vllm
from tools.support.gateway import user


@pytest.fixture(scope="module")
def engine():
    with vllm("--enable-lora", VLLM_SKIP_MODEL_NAME_VALIDATION="1") as engine:
        yield engine


class TestRaw(EngineContract, VllmChecks):
    async def test_recorded_logprobs_agree_with_one_forward_pass(self, gateway):
        await assert_logprobs_agree(gateway, [0, 1])

    test_a_json_schema_is_enforced = None


async def test_the_mode_shows_in_a_trial_too(engine):
    assert not await shows_processed_in_a_trial(engine)


@pytest.mark.parametrize("asked", [{"temperature": 0.5}, {"response_format": {"type": "json_object"}}])
async def test_sampling_that_the_logprobs_would_not_show_is_refused(gateway, asked):
    response = await (await gateway.session()).ask([user("Hi.")], **asked)
    assert (response.status, response.error["code"]) == (400, "unsupported_sampling")
    assert "--logprobs-mode processed_logprobs" in response.error["message"]


async def test_an_adapter_is_refused_where_the_base_could_answer_for_it(engine, gateway, adapters):
    await engine.post("/v1/load_lora_adapter", lora_name="lora", lora_path=adapters[0].folder)
    response = await (await gateway.session(adapter="lora")).ask([user("Hi.")])
    assert (response.status, response.error["code"]) == (409, "adapter_not_found")
    assert "VLLM_SKIP_MODEL_NAME_VALIDATION" in response.error["message"]
