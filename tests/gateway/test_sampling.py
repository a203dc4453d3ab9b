"""What the engine is told, and how much room a reply gets."""

import pytest

from tests.gateway.agents import talk
from tools.support.gateway import trained_ids, user
from tools.support.scripted_engine import ScriptedEngine


async def test_the_session_wins_and_what_nobody_sets_is_neutral(gateway):
    session = await gateway.session(sampling={"temperature": 1, "max_tokens": 50}, cache_salt="step-3")
    history = await talk(session, [user("Hi.")], "One.", temperature=0, top_p=0.5, max_tokens=20)
    await talk(session, [*history, user("More.")], "Two.", max_tokens=900)

    sent = [exchange.sampling for exchange in gateway.engine.log]
    names = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "max_new_tokens")
    assert [[sampling[name] for name in names] for sampling in sent] == [
        [1, 0.5, -1, 0, 1, 20],
        [1, 1, -1, 0, 1, 50],
    ]
    assert [exchange.body["cache_salt"] for exchange in gateway.engine.log] == ["step-3"] * 2
    [row] = await session.rows()
    assert [(t.sampling.temperature, t.sampling.top_p, t.sampling.max_tokens) for t in row.turns] == [
        (1, 0.5, 20),
        (1, 1, 50),
    ]


async def test_one_seed_for_a_group_gives_each_request_its_own(gateway):
    for _ in range(2):
        session = await gateway.session(sampling={"seed": 7})
        await talk(session, [user("Hi.")], "One.")
        await talk(session, [user("Hi.")], "One.")
    assert len({exchange.sampling["sampling_seed"] for exchange in gateway.engine.log}) == 4


async def test_an_agents_seed_is_left_out_and_noted(gateway, session):
    await talk(session, [user("Hi.")], "One.", seed=7)
    assert "sampling_seed" not in gateway.engine.log[0].sampling
    assert (await session.rows())[0].turns[0].notes == ("seed_ignored",)
    assert await gateway.metric('gateway_notes_total{note="seed_ignored"}') == 1


@pytest.mark.parametrize("token_id", [-1, 10**7, 10**30])
async def test_no_id_outside_the_vocabulary_reaches_the_engine(gateway, session, token_id):
    bias = {"logit_bias": {str(token_id): 5}}
    for response in (
        await session.ask([user("Hi.")], **bias),
        await gateway.request("POST", "/sessions", {"sampling": bias}),
    ):
        assert response.status == 400
        assert "logit_bias" in response.error["message"]
    assert gateway.engine.log == []


@pytest.mark.parametrize("stream", [False, True])
async def test_prompts_up_to_the_limit_are_sampled_or_told_to_compact(start_gateway, stream):
    async with (
        ScriptedEngine(64, script=lambda _: [11] * 100) as engine,
        start_gateway(engine=engine) as gateway,
    ):
        session = await gateway.session()
        outcomes = [
            await session.ask([user(" a" * n)], stream=stream, max_tokens=32_000) for n in range(45, 58)
        ]

        assert [len(exchange.prompt) for exchange in engine.log] == list(range(53, 58))
        assert {len(exchange.prompt) + len(exchange.ids) for exchange in engine.log} == {62}
        assert [response.status for response in outcomes] == [200] * 5 + [400] * 8
        assert outcomes[5].error["code"] == "context_length_exceeded"
        assert outcomes[5].error["message"] == (
            "prompt is too long: 58 tokens > 57 maximum. This model's maximum context length is 57 tokens"
        )
        assert (await session.summary())["turns"] == 5


async def test_a_row_never_passes_the_sessions_own_limit(gateway):
    session = await gateway.session(max_context_tokens=20)
    gateway.say("word " * 100)
    choice = (await session.ask([user("Hi.")])).json["choices"][0]
    assert choice["finish_reason"] == "length"
    assert (await session.ask([user("Hi."), choice["message"], user("More.")])).status == 400
    [row] = await session.rows()
    assert len(row.prompt_ids) + len(row.response_ids) == 20


@pytest.mark.parametrize("broken", ["null_logprob", "few_logprobs", "no_logprobs", "wrong_ids", "nan"])
async def test_a_reply_with_unsound_logprobs_is_not_stored(gateway, session, broken):
    gateway.say("Hello there.", broken=broken)
    assert (await session.ask([user("Hi.")])).status == 502
    assert await session.rows() == []


async def test_a_logprob_of_zero_is_a_logprob(gateway, session):
    gateway.say("Hello", logprobs=[0.0, -0.1])
    await session.chat([user("Hi.")])
    [row] = await session.rows()
    assert (row.response_mask, row.response_logprobs) == ([1, 1], [0.0, -0.1])


async def test_an_aborted_generation_is_resumed_within_its_cap(gateway, session):
    ids = gateway.say("word " * 20, abort_after=4)
    response = await session.ask([user("Hi.")], max_tokens=10)
    first, second = gateway.engine.log
    assert (second.prompt, second.sampling["max_new_tokens"]) == (first.prompt + ids[:4], 6)
    assert response.json["choices"][0]["message"]["content"] == gateway.decode(ids[:10])
    assert trained_ids((await session.rows())[0]) == ids[:10]
    assert await gateway.metric("gateway_resumed_tokens_total") == 4


async def test_a_session_can_fail_on_abort(gateway):
    session = await gateway.session(on_abort="fail")
    gateway.say("word " * 20, abort_after=4)
    assert (await session.ask([user("Hi.")])).status == 503
    assert await session.rows() == []


async def test_a_top_k_of_one_is_sent_and_recorded_as_greedy(gateway, session):
    await talk(session, [user("Hi.")], "One.", top_k=1, temperature=0.5)
    assert gateway.engine.log[0].sampling["temperature"] == 0
    assert (await session.rows())[0].turns[0].sampling.temperature == 0


async def test_a_context_length_above_the_engines_does_not_count(start_gateway):
    async with ScriptedEngine(64) as engine, start_gateway(engine=engine, context_length=4096) as gateway:
        await talk(await gateway.session(), [user("Hi.")], "One.")
        assert engine.log[0].sampling["max_new_tokens"] == 62 - len(engine.log[0].prompt)


@pytest.mark.parametrize("word", ["OURS", "THEIRS"])
async def test_the_sessions_stop_strings_and_the_agents_both_end_a_reply(gateway, word):
    session = await gateway.session(sampling={"stop": ["OURS", "BOTH"]})
    gateway.say(f"One {word}", end="", stop_string=word)
    reply = await session.chat([user("Hi.")], stop=["BOTH", "THEIRS"])
    assert reply["content"] == "One "
    assert gateway.engine.log[-1].sampling["stop"] == ["OURS", "BOTH", "THEIRS"]
    assert (await session.rows())[0].turns[0].sampling.stop == ("OURS", "BOTH", "THEIRS")


async def test_more_stop_strings_than_a_turn_can_store_are_refused(gateway):
    words = [f"word {number}" for number in range(33)]
    session = await gateway.session(sampling={"stop": words[:20]})
    response = await session.ask([user("Hi.")], stop=words[10:])
    assert (response.status, response.error["param"], gateway.engine.log) == (400, "stop", [])
    gateway.say("One.")
    await session.chat([user("Hi.")], stop=words[10:32])
    assert len((await session.rows())[0].turns[0].sampling.stop) == 32
