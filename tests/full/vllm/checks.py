"""The checks on a real model, changed where vLLM differs from SGLang by design."""

from uuid import uuid4

from gateway_service.engines.link import Link, open_client
from gateway_service.engines.vllm.logprobs import follow_the_temperature
from gateway_service.local_engine.scoring import largest_logprob_gap
from tests.engines.real_model import RealModelChecks, converse
from tests.engines.support import CONTEXT_LENGTH, real_model, sample
from tools.support.gateway import trained_ids, user

# vLLM caches whole blocks, which have 128 tokens on a CPU.
LONG_QUESTION = "Name a colour. " * 36


async def assert_logprobs_agree(gateway, temperatures):
    rows = []
    for temperature in temperatures:
        for stream in (False, True):
            session = await gateway.session(sampling={"temperature": temperature, "max_tokens": 5})
            rows.append(await converse(session, ["Name a colour.", "And in Chinese (中文)?"], stream=stream))
    gap = largest_logprob_gap(real_model(), rows)
    print(f"Largest logprob gap: {gap:.1e} over {sum(len(trained_ids(row)) for row in rows)} tokens")
    assert gap < 1e-3


async def shows_processed_in_a_trial(engine):
    async with open_client(None) as client:
        return await follow_the_temperature(Link(engine.url, client))


class VllmChecks(RealModelChecks):
    async def test_a_new_cache_salt_keeps_a_session_out_of_the_prefix_cache(self, gateway):
        async def cached_tokens(salt):
            response = await (await gateway.session(cache_salt=salt)).ask([user(LONG_QUESTION)], max_tokens=1)
            return response.json["usage"]["prompt_tokens_details"]["cached_tokens"]

        salt = f"run/{uuid4().hex}"
        assert [await cached_tokens(one) for one in (salt, salt, uuid4().hex)] == [0, 128, 0]

    test_a_budget_that_does_not_fit_is_an_overflow = None

    async def test_a_budget_that_does_not_fit_is_cut(self, pool):
        reply = await sample(pool, [5, 6] * (CONTEXT_LENGTH // 2 - 2), temperature=0, max_tokens=100)
        assert (len(reply.ids), reply.finish.reason) == (4, "length")
