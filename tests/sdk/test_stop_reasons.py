"""The policy pays for its own failures, and for no others."""

import asyncio
import sys

import pytest

from client_sdk import Batch, CommandRunner, InfrastructureError, TaskResult
from tests.sdk.agents import CHATTING, chat, giving, user

REWARDS = {"limit_reward": -1, "error_reward": -2, "timeout_reward": -3}
LIMITS = {"max_context_tokens": 100, "max_turns": 2}
LONG = user(" word" * 200)


async def stopping(*, session, how):
    await chat(session)
    if how == "error":
        raise KeyError
    try:
        if how == "max_turns":
            await chat(session, user("Two"))
            await chat(session, user("Three"))
        elif how != "done":
            await chat(session, LONG)
    except Exception:
        if how == "compacts":
            await chat(session, user("Shorter"))
        elif how == "gives none":
            return TaskResult()
        elif how != "gives one":
            raise
    return TaskResult(1)


ENDINGS = {
    "done": ("done", "ok", 1),
    "overflows": ("context_overflow", "failed", -1),
    "max_turns": ("max_turns", "failed", -1),
    "gives none": ("context_overflow", "ok", -1),
    "gives one": ("context_overflow", "ok", 1),
    "compacts": ("done", "ok", 1),
    "error": ("error", "failed", -2),
}
SAMPLES = [{"how": how} for how in ENDINGS]


async def test_each_ending_has_its_reason_and_its_reward(client, caplog):
    batch = await client.run_batch(SAMPLES, stopping, retries=1, **LIMITS, **REWARDS)
    assert [(one.stop_reason, one.status, one.reward_score) for one in batch.episodes] == [*ENDINGS.values()]
    assert all(one.main.reward_score == one.reward_score and one.attempts == 1 for one in batch.episodes)
    assert "goes unscored" not in caplog.text and "episodes failed" not in caplog.text


async def test_own_failures_that_go_unscored_are_counted_and_warned_of_once(client, caplog):
    batch = await client.run_batch(SAMPLES, stopping, **LIMITS)
    assert [one.reward_score for one in batch.episodes] == [1, None, None, None, 1, 1, None]
    assert caplog.text.count("goes unscored") == 1
    figures = batch.summary()
    assert [figures[f"stop/{one}"] for one in ("done", "context_overflow", "max_turns", "error")] == [
        2,
        3,
        1,
        1,
    ]
    assert (figures["reward/mean"], figures["pass@1"]) == (1, pytest.approx(3 / 7))


async def test_failures_that_are_scored_do_not_fail_a_batch_or_a_stream(client):
    batch = await client.run_batch([{}], giving(KeyError()), error_reward=0)
    stream = client.stream_groups([{}], giving(KeyError()), error_reward=0, give_up_after=1)
    assert [group.rewards async for group in stream] == [batch.groups[0].rewards] == [[0]]


async def test_no_option_scores_an_episode_without_a_row(client, caplog):
    async def runner(*, session):
        await chat(session, LONG)

    overflow = await client.run_episode({}, runner, **LIMITS, **REWARDS)
    error = await client.run_episode({}, lambda: 1 / 0, **REWARDS)
    assert [(one.stop_reason, one.scored) for one in (overflow, error)] == [
        ("context_overflow", False),
        ("error", False),
    ]
    assert "(context_overflow) goes unscored" in caplog.text


def command(code, grader=None):
    return CommandRunner([sys.executable, "-S", "-c", CHATTING + code], grader=grader, prompt_key=None)


async def not_a_number(*, session):
    await chat(session)
    return TaskResult(float("nan"))


class BrokenAdapter:
    def reward(self, result):
        raise KeyError


@pytest.mark.parametrize(
    ("runner", "options"),
    [
        (giving(TaskResult(1)), {"scorer": lambda: 1 / 0}),
        (giving(TaskResult(1)), {"reward_adapter": BrokenAdapter()}),
        (giving(None), {}),
        (not_a_number, {}),
        (command("report(rewrad=1)"), {}),
        (command("", grader=lambda: 1 / 0), {}),
        (command("", grader=lambda: sys.exit(1)), {}),
        (command("", grader=["false"]), {}),
    ],
)
async def test_a_fault_in_the_grading_is_not_the_policys(client, runner, options):
    episode = await client.run_episode({}, runner, **options, **REWARDS)
    assert (episode.status, episode.stop_reason, episode.scored) == ("failed", "done", False)
    assert episode.main and "pass@1" not in Batch([episode]).summary()


@pytest.mark.parametrize(
    ("grader", "expected"),
    [
        (None, ("error", -2)),
        (lambda: 1 / 0, ("error", -2)),
        (lambda: TaskResult(), ("error", -2)),
        (lambda: TaskResult(0.5), ("done", 0.5)),
    ],
)
async def test_a_command_that_fails_gets_its_grade_or_else_the_error_reward(client, grader, expected):
    episode = await client.run_episode({}, command("sys.exit(3)", grader), **REWARDS)
    assert (episode.stop_reason, episode.reward_score) == expected


@pytest.mark.parametrize(("agent", "expected"), [("true", ("done", None)), ("false", ("timeout", -3))])
async def test_a_grader_that_hangs_costs_only_an_agent_that_failed(client, agent, expected):
    async def hangs():
        await asyncio.Event().wait()

    async def runner(**arguments):
        await chat(arguments["session"])
        return await CommandRunner([agent], grader=hangs, prompt_key=None)(**arguments)

    episode = await client.run_episode({}, runner, timeout=2, **REWARDS)
    assert (episode.status, episode.stop_reason, episode.reward_score) == ("timeout", *expected)
    assert Batch([episode]).summary().get("pass@1") == (0 if agent == "false" else None)


@pytest.mark.parametrize(
    ("result", "options", "reward"),
    [
        (TaskResult(), {"reward_adapter": BrokenAdapter()}, -1),
        (TaskResult(), {"scorer": lambda: 1 / 0}, -1),
        (TaskResult(agent_rewards={"helper": 1}), {}, -1),
        (TaskResult(final_turn="nope"), {}, -1),
        (None, {}, -1),
        (TaskResult(agent_rewards={"policy": 1}), {}, 1),
        (TaskResult(1), {"scorer": lambda: 1 / 0}, None),
    ],
)
async def test_a_limit_is_paid_for_unless_the_runner_rewards_a_trained_row(client, result, options, reward):
    async def runner(*, session):
        await stopping(session=session, how="gives none")
        return result

    agents = {"policy": {}, "helper": {}}
    episode = await client.run_episode({}, runner, agents=agents, **options, **LIMITS, **REWARDS)
    assert episode.stop_reason == "context_overflow"
    assert episode.reward_score == episode.main.reward_score == reward


async def test_earlier_attempts_are_kept_and_counted(client, monkeypatch, tmp_path):
    monkeypatch.setattr("client_sdk.running.backoff.FIRST_PAUSE", 0)
    sessions = []

    async def runner(*, session):
        sessions.append(session.session_id)
        await chat(session)
        if len(sessions) < 3:
            raise InfrastructureError(f"Lost {len(sessions)}")
        return TaskResult(1)

    batch = await client.run_batch([{}], runner, retries=5)
    earlier = batch.episodes[0].earlier_attempts
    assert [(one.stop_reason, one.session_id) for one in earlier] == [
        ("infrastructure", id) for id in sessions[:2]
    ]
    assert "Lost 1" in earlier[0].error
    assert batch.summary()["earlier_attempts/infrastructure"] == batch.summary()["earlier_attempts"] == 2
    batch.save(tmp_path / "batch.jsonl")
    assert Batch.load(tmp_path / "batch.jsonl") == batch


async def test_turns_that_overlap_count_once_in_the_models_time(client, gateway):
    async def runner(*, session):
        release = asyncio.Event()
        for _ in range(3):
            gateway.say("Hello", hold=release)
        replies = asyncio.gather(*(chat(session, user(topic)) for topic in "abc"))
        await gateway.engine.asked(3)
        await asyncio.sleep(0.02)
        release.set()
        await replies
        return TaskResult(1)

    episode = await client.run_episode({}, runner)
    first = min(turn.began_at for turn in episode.turns)
    last = max(turn.began_at + turn.seconds for turn in episode.turns)
    assert episode.model_seconds == pytest.approx(last - first, abs=0.001)
    assert 0 < episode.other_seconds <= episode.seconds - episode.model_seconds + 0.002
