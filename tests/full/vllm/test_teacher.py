"""A teacher on vLLM, for a student whose replies are scripted."""

import pytest
from msgspec.structs import replace

from client_sdk import RolloutError, score_tokens
from gateway_service.local_engine.scoring import largest_logprob_gap
from tests.engines.support import real_model
from tests.engines.teacher import TOLERANCE, forked_batch, rows_of
from tests.full.vllm.servers import vllm


@pytest.fixture(scope="module")
def teacher():
    with vllm("--logprobs-mode", "processed_logprobs") as engine:
        yield engine


async def scripted_batch(start_gateway, model):
    async with start_gateway(model) as gateway:
        gateway.engine.script = lambda _: gateway.encode("It is red.<|im_end|>")
        return await forked_batch(gateway)


async def test_the_teachers_logprobs_agree_with_one_forward_pass(start_gateway, teacher):
    batch = await scripted_batch(start_gateway, "smollm2")
    for _ in ("cold", "with the rows in the teacher's cache"):
        await score_tokens(batch, teacher.url)
        rows = [replace(row, response_logprobs=row.teacher_logprobs) for row in rows_of(batch)]
        gap = largest_logprob_gap(real_model(), rows)
        print(f"Teacher's gap: {gap:.1e} over {sum(sum(row.response_mask) for row in rows)} tokens")
        assert gap < TOLERANCE


async def test_a_student_with_another_vocabulary_is_refused(start_gateway, teacher):
    with pytest.raises(RolloutError, match="another vocabulary"):
        await score_tokens(await scripted_batch(start_gateway, "qwen3"), teacher.url)
