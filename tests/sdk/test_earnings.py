"""Which rows and turns get which reward and advantage."""

import json
import math

import numpy as np
import pytest
from anthropic import AsyncAnthropic
from openai import AsyncOpenAI

from client_sdk import Batch, CommandRunner, TaskResult, compute_score, mixed_rewards
from client_sdk.export import to_arrays, to_slime, to_trl
from client_sdk.records import METADATA_KEY
from tests.sdk.agents import REPLY, ask, giving, user

AGENTS = {"solver": {}, "critic": {}, "judge": {"train": False}}


def debate(result):
    """Each agent speaks once. `result` gets the repeat's index and the ids of their replies."""

    async def runner(*, session, repeat_index):
        ids = {name: (await ask(session, name, user(name)))["id"] for name in ("critic", "solver", "judge")}
        return result(repeat_index, ids)

    return runner


def by_agent(episode, field):
    return {row.agent: getattr(row, field) for row in episode.trajectories}


async def two_turns(*, session, repeat_index):
    first = await ask(session, "policy", user("One"))
    second = await ask(session, "policy", user("One"), first["choices"][0]["message"], user("Two"))
    return TaskResult(turn_rewards={first["id"]: 0.25, second["id"]: repeat_index})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("metrics", {"tests": math.nan}),
        ("metrics", {"tests": "1"}),
        ("metrics", {"acc": 0}),
        ("metrics", [1]),
        ("agent_rewards", {1: 1}),
        ("agent_rewards", {"solver": None}),
        ("turn_rewards", {"\ud800": 1}),
        ("turn_rewards", {"id": [1]}),
        ("final_turn", 3),
        ("final_turn", ""),
    ],
)
def test_a_bad_field_is_refused_by_name(name, value):
    with pytest.raises((TypeError, ValueError), match=f"TaskResult.{name}"):
        TaskResult(accuracy=1, **{name: value})


async def test_metrics_need_no_scorer_and_reach_one(client):
    runner = giving(TaskResult(1, accuracy=1, metrics={"tests": np.float32(0.5)}))
    for scorer in (None, compute_score):
        episode = await client.run_episode({}, runner, scorer=scorer)
        assert episode.reward_metrics == episode.main.reward_metrics == {"acc": 1, "tests": 0.5}


async def test_a_result_file_takes_the_same_keys(client):
    async def runner(**arguments):
        reply = (await ask(arguments["session"], "solver", user("Hi")))["id"]
        result = {"metrics": {"m": 2}, "agent_rewards": {"solver": 3}, "turn_rewards": {reply: 4}}
        text = json.dumps(result | {"final_turn": reply})
        write = ["sh", "-c", 'printf %s "$0" > "$ROLLOUT_RESULT_FILE"', text]
        return await CommandRunner(write, prompt_key=None)(**arguments)

    episode = await client.run_episode({}, runner, agents=AGENTS)
    assert (episode.reward_metrics, episode.main.reward_score, episode.reward_score) == ({"m": 2}, 3, 4)


async def test_each_agent_has_its_own_reward_and_baseline(client, tmp_path):
    runner = debate(
        lambda repeat, ids: TaskResult(
            repeat, agent_rewards={"critic": 10 - 4 * repeat}, final_turn=ids["solver"]
        )
    )
    batch = await client.run_batch([{}], runner, n=2, agents=AGENTS, select="all")
    first, second = batch.episodes
    assert by_agent(first, "reward_score") == {"solver": 0, "critic": 10, "judge": None}
    assert by_agent(first, "advantage") == {"solver": -0.5, "critic": 2, "judge": None}
    assert by_agent(second, "advantage") == {"solver": 0.5, "critic": -2, "judge": None}
    assert (first.advantage, first.main.agent, first.dropped) == (-0.5, "solver", {"frozen": 3})
    batch.save(tmp_path / "batch.jsonl")
    assert Batch.load(tmp_path / "batch.jsonl") == batch

    batch.groups[0].assign_advantages(of_group=lambda group: [2 * reward for reward in group.rewards])
    assert by_agent(second, "advantage") == {"solver": 2, "critic": 12, "judge": None}


@pytest.mark.parametrize("rewarded", ["solver", "critic"])
async def test_an_agent_with_no_reward_at_all_is_not_trained(client, caplog, rewarded):
    runner = debate(
        lambda repeat, ids: TaskResult(agent_rewards={rewarded: repeat}, final_turn=ids["solver"])
    )
    batch = await client.run_batch([{}], runner, n=2, agents=AGENTS)
    episode = batch.episodes[1]
    assert (episode.reward_score, episode.dropped) == (1, {"frozen": 3, "unrewarded": 3})
    for row in episode.trajectories:
        expected = (1, 0.5, 3) if row.agent == rewarded else (None, None, 0)
        assert (row.reward_score, row.advantage, sum(row.response_mask)) == expected
    assert caplog.text.count("has no reward, so its rows are not trained") == 1


@pytest.mark.parametrize(("earner", "critic"), [("solver", (None, None, 0)), ("critic", (0.5, 0.25, 3))])
async def test_an_agent_that_is_not_named_gets_only_its_own_turns_rewards(client, tmp_path, earner, critic):
    def result(repeat, ids):
        turn_rewards = {ids["solver"]: 4 * repeat} | {ids[earner]: repeat / 2}
        return TaskResult(agent_rewards={"solver": 1}, turn_rewards=turn_rewards, final_turn=ids["solver"])

    (await client.run_batch([{}], debate(result), n=2, agents=AGENTS)).save(tmp_path / "batch.jsonl")
    batch = Batch.load(tmp_path / "batch.jsonl")
    rows = batch.episodes[1].trajectories
    assert [(row.reward_score, row.advantage, sum(row.response_mask)) for row in rows] == [(1, 0, 3), critic]
    assert set(to_arrays(batch, pad_token_id=0)["rewards"]) == ({1} if earner == "solver" else {0, 0.5, 1})


@pytest.mark.parametrize("agents", [None, {"policy": {}}])
async def test_a_reward_that_the_caller_changes_reaches_every_export(client, agents):
    runner = giving(TaskResult(1), KeyError())
    batch = await client.run_batch([{}], runner, n=2, agents=agents, error_reward=0)
    for episode in batch.episodes:
        episode.reward_score = 5 - 10 * episode.reward_score
    batch.groups[0].assign_advantages()
    arrays = to_arrays(batch, pad_token_id=0)
    assert arrays["rewards"].tolist() == arrays["advantages"].tolist() == [-5, 5]
    assert to_trl(batch)["episode_reward"] == [sample["reward"] for sample in to_slime(batch)] == [-5, 5]


@pytest.mark.parametrize(
    ("critic", "advantage", "mixed"),
    [
        ([{"critic": 2}, {"critic": 2}], "mean", False),
        ([{"critic": 2}, {"critic": 3}], "mean", True),
        ([{"critic": 2}, {}], "mean", True),
        ([{}, {}], lambda group: [[1, -1], [-1, 1]], True),
        ([{}, {}], lambda group: [[0, 0], [0, 0]], False),
    ],
)
async def test_one_agent_or_the_turns_can_make_a_group_mixed(client, critic, advantage, mixed):
    runner = debate(lambda repeat, ids: TaskResult(1, agent_rewards=critic[repeat], final_turn=ids["solver"]))
    batch = await client.run_batch([{}], runner, n=2, agents=AGENTS, advantage=advantage)
    assert mixed_rewards(batch.groups[0]) == batch.summary()["groups/mixed"] == mixed


@pytest.mark.parametrize(
    ("fields", "of_turn", "passes"),
    [
        ({"reward": 1}, -0.01, 1),
        ({"reward": 0}, 2, 0),
        ({}, 2, 0),
        ({"agent_rewards": {"solver": 1}}, -0.01, 1),
        ({"reward": 0, "agent_rewards": {"solver": 1}}, 2, 0),
    ],
)
async def test_a_pass_is_judged_before_turn_rewards(client, fields, of_turn, passes):
    runner = debate(lambda _, ids: TaskResult(**fields, turn_rewards={ids["solver"]: of_turn}))
    assert (await client.run_batch([{}], runner, agents=AGENTS)).summary()["pass@1"] == passes


async def test_turn_rewards_are_added_after_the_scorer_even_where_their_row_is_left_out(client):
    runner = debate(
        lambda _, ids: TaskResult(
            turn_rewards={ids["solver"]: 0.25, ids["critic"]: 0.5}, final_turn=ids["solver"]
        )
    )
    for scorer, reward in [(None, 0.75), (lambda: 2, 2.75)]:
        episode = await client.run_episode({}, runner, agents=AGENTS, select="main", scorer=scorer)
        (row,) = episode.trajectories
        assert (episode.reward_score, row.reward_score, row.turns[0].reward) == (reward, reward, 0.25)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (lambda ids: {"final_turn": "a&b c"}, "final_turn names 'a&b c', which is not the id"),
        (lambda ids: {"final_turn": ids["judge"]}, "frozen agent 'judge'"),
        (lambda ids: {"turn_rewards": {"nope": 1}}, "turn_rewards names 'nope'"),
        (lambda ids: {"turn_rewards": {ids["judge"]: 1}}, "frozen agent 'judge'"),
        (lambda ids: {"agent_rewards": {"solvr": 1}}, "agent_rewards names 'solvr'"),
        (lambda ids: {"agent_rewards": {"judge": 1}}, "'judge', which is frozen"),
    ],
)
async def test_a_reward_for_what_is_not_there_fails_the_episode(client, fields, message):
    runner = debate(lambda _, ids: TaskResult(1, **fields(ids)))
    episode = await client.run_episode({}, runner, agents=AGENTS, error_reward=-1, retries=1)
    assert (episode.status, episode.reward_score, episode.attempts) == ("failed", None, 1)
    assert message in episode.error


async def test_a_final_turn_that_the_store_has_lost_is_the_infrastructures(client):
    def result(_, ids):
        return TaskResult(1, final_turn=ids["solver"][:-8] + "0" * 8)

    episode = await client.run_episode({}, debate(result), agents=AGENTS)
    assert (episode.stop_reason, episode.scored, episode.incidents) == ("infrastructure", False, {"store": 1})


async def test_only_frozen_rows_make_no_episode(client):
    agents = {"*": {"train": False}}
    for outcome in (TaskResult(1), KeyError()):
        episode = await client.run_episode({}, giving(outcome), agents=agents, select="all", error_reward=0)
        assert (episode.status, episode.scored, episode.main) == ("failed", False, None)
        assert ("Only frozen agents" if isinstance(outcome, TaskResult) else "KeyError") in episode.error


async def test_the_scorer_reads_the_named_reply_of_a_whole_row(client, gateway):
    async def runner(*, session):
        first = await ask(session, "policy", user("One"))
        await ask(session, "policy", user("One"), first["choices"][0]["message"], user("Thanks"))
        await ask(session, "policy", user("A verdict?"))
        return TaskResult(final_turn=first["id"])

    gateway.say("42")
    episode = await client.run_episode({}, runner, scorer=lambda solution_str: float(solution_str))
    assert (episode.reward_score, episode.main.num_turns, episode.main_guessed) == (42, 2, False)
    assert episode.main.messages[-1]["content"] == REPLY


async def test_finalize_takes_the_reply_id_of_every_protocol(client):
    async with client.session() as session:
        async with (
            AsyncOpenAI(base_url=session.base_url, api_key=session.api_key) as openai,
            AsyncAnthropic(base_url=session.anthropic_base_url, api_key=session.api_key) as anthropic,
        ):
            replies = {
                "a": await openai.chat.completions.create(model="m", messages=[user("a")]),
                "b": await openai.responses.create(model="m", input="b"),
                "c": await anthropic.messages.create(model="m", max_tokens=9, messages=[user("c")]),
            }
        with pytest.raises(ValueError, match="final_turn names 'nope'"):
            await client.finalize(session, final_turn="nope")
        for prompt, reply in replies.items():
            (main,) = await client.finalize(session, select="main", final_turn=reply.id)
            assert main.messages[0]["content"] == prompt


@pytest.mark.parametrize(("earner", "warnings"), [("critic", 1), ("solver", 0)])
async def test_turn_rewards_that_an_agents_own_reward_leaves_out_are_warned_of(
    client, caplog, earner, warnings
):
    runner = debate(lambda _, ids: TaskResult(1, agent_rewards={"critic": 0}, turn_rewards={ids[earner]: 1}))
    await client.run_batch([{}], runner, n=2, agents=AGENTS)
    assert caplog.text.count("'critic' has turn rewards") == warnings


async def test_a_guessed_main_row_is_counted_and_warned_of_once(client, caplog):
    batch = await client.run_batch([{}], debate(lambda *_: TaskResult(1)), n=2)
    assert [episode.main_guessed for episode in batch.episodes] == [True, True]
    assert (batch.summary()["main_guessed"], caplog.text.count("the main row is a guess")) == (2, 1)


@pytest.mark.parametrize(
    ("advantage", "expected"),
    [("mean", [-2, 0, 2]), ("grpo", [-1, 0, 1]), ("rloo", [-3, 0, 3])],
)
async def test_the_named_advantages(client, advantage, expected):
    runner = giving(TaskResult(1), TaskResult(3), TaskResult(5), TaskResult())
    (group,) = (await client.run_batch([{}], runner, n=4, advantage=advantage)).groups
    assert [episode.main.advantage for episode in group.episodes] == pytest.approx([*expected, None])
    for rewards, zeros in [([0.1, 0.1, 0.1], [0, 0, 0]), ([7, None, None], [0, None, None])]:
        for episode, reward in zip(group.episodes, rewards, strict=False):
            episode.reward_score = reward
        group.assign_advantages(advantage)
        assert [episode.advantage for episode in group.episodes] == [*zeros, None]


@pytest.mark.parametrize(
    "advantage",
    [
        lambda group: [np.array([turn.reward for turn in one.turns]) for one in group.episodes],
        lambda group: [{turn.id: turn.reward for turn in one.turns} for one in group.episodes],
        lambda group: {turn.id: turn.reward for one in group.episodes for turn in one.turns},
    ],
)
async def test_a_function_gives_each_turn_its_advantage(client, advantage):
    (group,) = (await client.run_batch([{}], two_turns, n=2, advantage=advantage)).groups
    assert [[turn.advantage for turn in one.main.turns] for one in group.episodes] == [[0.25, 0], [0.25, 1]]
    assert [(one.advantage, one.main.advantage) for one in group.episodes] == [(0.125,) * 2, (0.625,) * 2]
    group.assign_advantages()
    assert {turn.advantage for one in group.episodes for turn in one.turns} == {None}


async def test_a_bad_advantage_is_refused(client):
    with pytest.raises(ValueError, match="advantage must be"):
        await client.run_batch([{}], two_turns, advantage="ppo")
    (group,) = (await client.run_batch([{}], two_turns, n=2)).groups
    for answer, message in [
        (None, "a number for each episode or each turn, not None"),
        ([1], "1 values for 2 rewards"),
        ([1, math.inf], "must be finite"),
        (["a", "b"], "not 'a'"),
        ([[1], [1]], "1 values for an episode of 2 turns"),
        ({}, "no value for the turn"),
        ({turn.id: 0 for one in group.episodes for turn in one.turns} | {"x": 0}, "'x', which is no"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            group.assign_advantages(of_group=lambda _, answer=answer: answer)


async def test_a_session_says_where_in_a_run_it_belongs(client):
    async def runner(*, session):
        await ask(session, "policy", user("Hi"))
        (own,) = [one for one in await client.list_sessions() if one.session_id == session.session_id]
        return TaskResult(extra_info=own.metadata)

    batch = await client.run_batch([{}, {}], runner, n=2, metadata={"step": 3})
    run = batch.episodes[0].run_id
    assert [episode.metadata for episode in batch.episodes] == [
        {"step": 3, METADATA_KEY: {"run": run, "sample": sample, "repeat": repeat}}
        for sample in (0, 1)
        for repeat in (0, 1)
    ]
    assert (await client.run_episode({}, runner)).run_id not in ("", run)
