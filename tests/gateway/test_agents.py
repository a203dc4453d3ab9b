"""Named agents, and the limit on turns."""

import asyncio

import pytest

from tests.gateway.agents import talk
from tests.protocols.clients import every_client
from tests.support.ledger import assert_exact_and_once
from tools.support.gateway import user

AGENTS = {"solver": {}, "judge": {"train": False, "sampling": {"temperature": 0, "max_tokens": 50}}}


async def test_a_frozen_agents_tokens_are_kept_untrained_and_never_main(gateway):
    session = await gateway.session(
        agents=AGENTS, sampling={"temperature": 0.7, "top_p": 0.9, "max_tokens": 9}
    )
    await talk(session, [user("Task.")], "One.", model="solver")
    await talk(session, [user("Judge.")], "Hm.", "Good.", model="judge")

    solved, *judged = gateway.engine.log
    main, frozen = await session.rows()
    assert [(row.kind, row.agent) for row in (main, frozen)] == [("main", "solver"), ("frozen", "judge")]
    assert not any(frozen.response_mask) and not any(frozen.response_logprobs)
    assert [frozen.response_ids[turn.start : turn.end] for turn in frozen.turns] == [
        one.ids for one in judged
    ]
    assert_exact_and_once([main, frozen], [solved])
    answer = await session.finalize()
    assert (answer["dropped"], answer["main_guessed"]) == (
        {"frozen": sum(len(one.ids) for one in judged)},
        False,
    )
    assert frozen.turns[0].fork.cause == "agent"
    sent = [
        [one.sampling[name] for name in ("temperature", "top_p", "max_new_tokens")]
        for one in (solved, judged[0])
    ]
    assert sent == [[0.7, 0.9, 9], [0, 0.9, 50]]


async def test_no_row_mixes_two_agents(gateway):
    session = await gateway.session(agents={"a": {}, "*": {}})
    history = await talk(session, [user("Task.")], "One.", model="a")
    history = await talk(session, [*history, user("You now.")], "Two.", model="b")
    history = await talk(session, [*history, user("Again.")], "Three.", model="c")
    await talk(session, [*history, user("Back.")], "Four.", model="a")
    rows = await session.rows()
    assert [(row.agent, row.num_turns) for row in rows] == [("a", 2), ("*", 2)]
    assert_exact_and_once(rows, gateway.engine.log)


async def test_only_frozen_rows_give_no_main(gateway):
    session = await gateway.session(agents=AGENTS)
    await talk(session, [user("Judge.")], "Good.", model="judge")
    assert [row.kind for row in await session.rows()] == ["frozen"]


@every_client
async def test_an_unknown_name_is_told_the_names(gateway, client):
    session = await gateway.session(agents=AGENTS)
    response = await session.post(client.route, client(session).tell("Hi.").body())
    assert response.status == 400 and "'solver', 'judge'" in response.error["message"]
    assert [model.id async for model in session.openai.models.list()] == ["solver", "judge"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"agents": {}}, "agents"),
        ({"agents": {"": {}}}, "agents"),
        ({"agents": {"a": {"trained": False}}}, "trained"),
        ({"agents": {"a": {"sampling": {"temp": 0}}}}, "temp"),
        ({"agents": {"a": {"sampling": {"logit_bias": {"999999999": 1}}}}}, "logit_bias"),
        ({"max_turns": 0}, "max_turns"),
    ],
)
async def test_bad_options_are_refused_by_name(gateway, options, words):
    response = await gateway.request("POST", "/sessions", options)
    assert response.status == 400 and words in response.error["message"]


async def test_max_turns_counts_and_limits_only_trained_agents(gateway):
    session = await gateway.session(agents=AGENTS, max_turns=2)
    await talk(session, [user("Judge.")], "Ready.", model="judge")
    history = await talk(session, [user("Task.")], "One.", "Two.", model="solver")
    await talk(session, [user("Judge again.")], "Good.", model="judge")
    refused = await session.ask([*history, user("More.")], model="solver")
    assert (refused.status, refused.error["code"]) == (400, "max_turns_exceeded")
    assert len(gateway.engine.log) == 4
    assert (await session.finalize())["limit"] == "max_turns"


@pytest.mark.parametrize("in_redis", [False, True])
async def test_max_turns_holds_for_requests_side_by_side(start_gateway, redis_url, in_redis):
    async with start_gateway(redis=redis_url if in_redis else None) as gateway:
        session, hold = await gateway.session(max_turns=2), asyncio.Event()
        for _ in range(4):
            gateway.say("Yes.", hold=hold)
        asking = asyncio.gather(*(session.ask([user(f"Vote {number}.")]) for number in range(4)))
        await gateway.engine.asked(4)
        hold.set()
        assert sorted(response.status for response in await asking) == [200, 200, 400, 400]
        answer = await session.finalize()
        assert (len(answer["trajectories"]), answer["incidents"]) == (2, {"max_turns": 2})
