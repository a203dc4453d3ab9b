"""Who answers for a trial that goes wrong."""

import math
from contextlib import AsyncExitStack
from urllib.parse import urlsplit

import pytest

from client_sdk import GatewayClient
from tests.full.harbor.sandbox import Sandbox
from tests.full.harbor.tasks import SOLVE, giving, policy, stand_in, write_task
from tools.support.link import Link

PENALTIES = {"timeout_reward": -1, "error_reward": -2, "limit_reward": -3}


def failing_once(error):
    async def action(sandbox):
        if len(Sandbox.started) == 1:
            raise error

    return action


async def dying_once(sandbox):
    if len(Sandbox.started) == 1:
        await sandbox.kill()


@pytest.mark.parametrize(
    ("step", "action"),
    [
        ("start", failing_once(RuntimeError("No capacity"))),
        ("tmux new-session", dying_once),
        (SOLVE, failing_once(RuntimeError("The provider hung up"))),
        (SOLVE, dying_once),
        ("test-stdout.txt", dying_once),
    ],
    ids=["start", "setup", "error of exec", "death under the agent", "under the verifier"],
)
async def test_a_failure_of_the_sandbox_is_run_again(client, harbor, tmp_path, step, action):
    Sandbox.before[step] = action

    episode = await client.run_episode(write_task(tmp_path / "t"), harbor(), retries=1, **PENALTIES)

    assert (episode.attempts, episode.reward_score) == (2, 1)
    assert [attempt.stop_reason for attempt in episode.earlier_attempts] == ["infrastructure"]


async def test_a_timeout_of_the_sandbox_is_not_the_agents(client, harbor, tmp_path):
    Sandbox.before["--output-format"] = failing_once(TimeoutError())

    episode = await client.run_episode(write_task(tmp_path / "t"), harbor("claude-code"), **PENALTIES)

    assert episode.stop_reason == "infrastructure"
    assert "cut off" in episode.error


async def test_an_agent_that_cannot_be_installed_is_not_the_policys_failure(client, harbor, tmp_path):
    broken = dict.fromkeys(["curl", "git", "gcc", "make"], "#!/bin/sh\necho 'No index'; exit 1")
    task = write_task(tmp_path / "t", programs=broken)

    episode = await client.run_episode(task, harbor("mini-swe-agent", kwargs={"skip_install": False}))

    assert episode.stop_reason == "infrastructure"
    assert "installation failed" in episode.error


@pytest.mark.parametrize(
    ("verifier", "cause"),
    [
        ("exit 1", "RewardFileNotFoundError"),
        ("echo passed > $REWARD.txt", "VerifierOutputParseError"),
        (giving({"reward": 1, "speed": math.nan}), "Non-finite"),
        (giving({}), "no number"),
        (giving({"reward": 1, "": 2}), "numbers cannot be used"),
        ("sleep 60", "VerifierTimeoutError"),
    ],
)
async def test_a_verifier_that_fails_costs_the_policy_nothing(client, harbor, tmp_path, verifier, cause):
    task = write_task(tmp_path / "t", verifier=verifier, config="[verifier]\ntimeout_sec = 3")

    episode = await client.run_episode(task, harbor(), **PENALTIES)

    assert (episode.status, episode.stop_reason, episode.reward_score) == ("failed", "infrastructure", None)
    assert cause in episode.error
    assert str(tmp_path / "trials") in episode.error


async def test_a_sandbox_that_fails_to_stop_loses_no_reward(client, harbor, tmp_path, caplog):
    async def fail(sandbox):
        del Sandbox.before["stop"]
        await sandbox.stop(delete=True)
        raise RuntimeError("Already gone")

    Sandbox.before["stop"] = fail

    episode = await client.run_episode(write_task(tmp_path / "t"), harbor())

    assert episode.reward_score == 1
    assert "may not have stopped: Already gone" in caplog.text


@pytest.mark.parametrize(("limit", "timeout"), [("[agent]\ntimeout_sec = 8", None), ("", 10)])
async def test_the_agents_timeout_is_a_timeout_though_the_work_is_done(
    client, harbor, tmp_path, limit, timeout
):
    task = write_task(tmp_path / "t", config=limit, programs={"claude": stand_in(f"{SOLVE}; sleep 600")})

    episode = await client.run_episode(task, harbor("claude-code"), timeout=timeout, retries=1, **PENALTIES)

    assert (episode.status, episode.stop_reason, episode.reward_score) == ("timeout", "timeout", -1)
    assert (episode.attempts, episode.finished) == (1, False)


async def test_a_slow_verifier_is_not_the_policys_timeout(client, harbor, tmp_path):
    task = write_task(tmp_path / "t", verifier="sleep 600", programs={"claude": stand_in()})

    episode = await client.run_episode(task, harbor("claude-code"), timeout=10, **PENALTIES)

    assert (episode.status, len(episode.trajectories), episode.reward_score) == ("timeout", 1, None)


@pytest.mark.parametrize("last_words", ["Oops", "Not logged in", "API Error: Overloaded"])
async def test_an_agent_that_crashes_is_graded_whatever_it_printed(client, harbor, tmp_path, last_words):
    task = write_task(tmp_path / "t", programs={"claude": stand_in(f"echo {last_words}; exit 3")})

    episode = await client.run_episode(task, harbor("claude-code"), **PENALTIES)

    assert (episode.stop_reason, episode.reward_score) == ("done", 0)
    assert episode.metadata["agent_exit_status"] == 3
    assert last_words in episode.metadata["agent_output"]


async def test_at_max_turns_the_verifiers_reward_stands(client, harbor, tmp_path):
    episode = await client.run_episode(write_task(tmp_path / "t"), harbor(), max_turns=1, **PENALTIES)

    assert (episode.stop_reason, episode.reward_score) == ("max_turns", 1)


@pytest.mark.parametrize(
    ("agent", "kwargs"), [("terminus-2", {"enable_summarize": False}), ("mini-swe-agent", {})]
)
async def test_at_the_contexts_limit_the_verifiers_reward_stands(client, harbor, tmp_path, agent, kwargs):
    task = write_task(tmp_path / "t", f"{SOLVE}; seq -s ' ' 1000 2200")
    runner = harbor(agent, kwargs=kwargs)

    episode = await client.run_episode(task, runner, max_context_tokens=3000, **PENALTIES)

    assert (episode.stop_reason, episode.reward_score) == ("context_overflow", 1)


async def test_an_agent_that_loses_the_gateway_is_not_graded(start_gateway, harbor, tmp_path):
    task = write_task(tmp_path / "t", programs={"claude": stand_in("exit 1")})
    async with AsyncExitStack() as route:
        link = await route.enter_async_context(Link(0))
        Sandbox.before["download_dir"] = lambda sandbox: route.aclose()
        async with (
            start_gateway("qwen3", public_url=f"http://127.0.0.1:{link.port}") as gateway,
            GatewayClient(gateway.url) as client,
        ):
            link.target_port = urlsplit(gateway.url).port
            gateway.engine.script = policy(gateway)

            episode = await client.run_episode(task, harbor("claude-code"), **PENALTIES)

    assert (episode.stop_reason, len(episode.trajectories)) == ("infrastructure", 1)
    assert "readyz cannot be reached" in episode.error
