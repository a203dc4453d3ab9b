"""What must hold through the real gateway, on any engine that runs SmolLM2 itself."""

import asyncio
import json
from uuid import uuid4

import pytest
from msgspec.structs import replace

from gateway_service.errors import ContextOverflow
from tests.engines.contract import streamed_and_whole
from tests.engines.support import real_model, sample
from tools.support.gateway import assistant, system, trained_ids, user

STORY = [system("Be brief."), user("Tell a very long story.")]


async def converse(session, questions, *, stream):
    messages = [system("Be brief.")]
    for question in questions:
        messages.append(user(question))
        messages.append({"role": "assistant", "content": await reply_to(session, messages, stream=stream)})
    [row] = await session.rows()
    return row


async def reply_to(session, messages, *, stream):
    if not stream:
        return (await session.chat(messages))["content"]
    response = await session.ask(messages, stream=True)
    assert response.body.endswith(b"data: [DONE]\n\n") and b'"error"' not in response.body, response.body
    events = [json.loads(line[5:]) for line in response.body.splitlines() if line.startswith(b"data: {")]
    return "".join(choice["delta"].get("content") or "" for event in events for choice in event["choices"])


class RealModelChecks:
    @pytest.fixture
    async def gateway(self, start_gateway, engine):
        async with start_gateway("smollm2", engine=engine, engine_api_key=engine.api_key) as gateway:
            yield gateway

    async def test_recorded_logprobs_agree_with_one_forward_pass(self, gateway):
        from gateway_service.local_engine.scoring import largest_logprob_gap

        questions = ["Name a colour.", "And in Chinese (中文)?", "Why?"]
        cases = [
            ({"temperature": 1}, False),
            ({"temperature": 1}, True),
            ({"temperature": 0.7, "top_k": 5}, False),
        ]
        sessions = [
            (await gateway.session(sampling=case | {"max_tokens": 6}), stream) for case, stream in cases
        ]
        rows = await asyncio.gather(*(converse(s, questions, stream=stream) for s, stream in sessions))
        assert [row.num_turns for row in rows] == [3, 3, 3]
        gap = largest_logprob_gap(real_model(), rows)
        print(f"Largest logprob gap: {gap:.1e} over {sum(len(trained_ids(row)) for row in rows)} tokens")
        assert gap < 1e-3
        one_id_lost = replace(rows[0], prompt_ids=rows[0].prompt_ids[:-1])
        assert largest_logprob_gap(real_model(), [one_id_lost]) > 1e-3

    @streamed_and_whole
    async def test_an_agent_that_hangs_up_stops_the_engine(self, gateway, engine, pool, stream):
        session = await gateway.session(sampling={"temperature": 0})
        request = asyncio.create_task(session.ask(STORY, stream=stream))
        await engine.running(1)
        request.cancel()
        await self.assert_stops_early(engine, pool)
        assert (await session.summary())["turns"] == 0

    async def test_weights_loaded_in_mid_reply_are_marked_in_the_row(self, gateway, engine):
        old, session = (
            await engine.label(),
            await gateway.session(sampling={"temperature": 0, "max_tokens": 12}),
        )
        body = {"model": "policy", "messages": STORY, "stream": True}
        async with gateway.http.post(f"{session.base_url}/chat/completions", json=body) as response:
            await response.content.readline()
            await engine.admin("/pause_generation", mode="abort")
            try:
                await engine.admin("/update_weights_from_disk", model_path=real_model(), weight_version="new")
                assert (await gateway.request("GET", "/readyz")).status == 200
            finally:
                await engine.admin("/continue_generation")
            assert (await response.read()).endswith(b"data: [DONE]\n\n")
        [row] = await session.rows()
        before, after = row.turns[0].weight_versions
        assert (before.version, after.version) == (old, "new")
        assert 0 == before.start < before.end == after.start < after.end == len(trained_ids(row)) == 12

    async def test_a_new_cache_salt_keeps_a_session_out_of_the_prefix_cache(self, gateway):
        async def cached_tokens(salt):
            response = await (await gateway.session(cache_salt=salt)).ask(STORY, max_tokens=1)
            return response.json["usage"]["prompt_tokens_details"]["cached_tokens"]

        salt = uuid4().hex
        assert await cached_tokens(salt) == 0
        assert await cached_tokens(salt) > 10
        assert await cached_tokens(uuid4().hex) == 0

    async def test_a_stop_string_in_reasoning_changes_no_token(self, start_gateway, engine):
        """The model does not reason, but it copies an earlier reply that does."""
        said = "<think>\nred, green, blue, pink, grey\n</think>\nOne, two, three"
        messages = [system("Repeat."), user(said), assistant(said), user(said), assistant("<think>\nred")]
        settings = {"engine": engine, "engine_api_key": engine.api_key, "reply_format": "hermes+think"}
        async with start_gateway("smollm2", **settings) as gateway:

            async def ask(**parameters):
                session = await gateway.session(sampling={"temperature": 0, "max_tokens": 20})
                reply = await session.chat(messages, continue_final_message=True, **parameters)
                return reply, trained_ids(*await session.rows())

            (whole, all_ids), (stopped, ids) = await asyncio.gather(ask(), ask(stop=","))
        assert stopped["reasoning_content"] == whole["reasoning_content"] == ", green, blue, pink, grey"
        assert (stopped["content"], ids) == ("One", all_ids[: len(ids)])
        assert gateway.decode(ids).endswith("One,")

    async def test_a_budget_that_does_not_fit_is_an_overflow(self, pool):
        with pytest.raises(ContextOverflow, match="276 tokens > 256 maximum"):
            await sample(pool, [5] * 20, max_tokens=256)

    async def test_a_json_schema_is_enforced(self, gateway):
        schema = {"type": "string", "enum": ["teal", "ochre"]}
        schema = {
            "type": "object",
            "properties": {"c": schema},
            "required": ["c"],
            "additionalProperties": False,
        }
        wanted = {"type": "json_schema", "json_schema": {"name": "colour", "schema": schema}}
        session = await gateway.session(sampling={"temperature": 0, "max_tokens": 40})
        reply = await session.chat(
            [system("Answer in JSON."), user("Name a colour.")], response_format=wanted
        )
        assert json.loads(reply["content"]) in ({"c": "teal"}, {"c": "ochre"})
