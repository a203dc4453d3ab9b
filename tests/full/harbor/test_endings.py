"""Who answers for a trial that goes wrong."""

import asyncio
import json
import math
import pickle
import threading
from contextlib import AsyncExitStack
from urllib.parse import urlsplit

import pytest
from harbor.agents.terminus_2.terminus_2 import Terminus2
from harbor.environments.base import ExecResult

from client_sdk import GatewayClient, HarborRunner
from client_sdk.runners import ray
from tests.full.harbor.sandbox import Sandbox
from tests.full.harbor.tasks import SEPARATE, SOLVE, giving, policy, stand_in, write_task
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


async def losing_docker_once(sandbox):
    return ExecResult(return_code=1, stdout="Cannot connect to Docker") if len(Sandbox.started) == 1 else None


@pytest.mark.parametrize(
    ("step", "action", "config"),
    [
        pytest.param("start", failing_once(RuntimeError("No capacity")), "", id="start"),
        pytest.param("tmux new-session", dying_once, "", id="setup"),
        pytest.param(SOLVE, failing_once(RuntimeError("The provider hung up")), "", id="error of exec"),
        pytest.param(SOLVE, failing_once(ValueError("Not JSON")), "", id="bad reply of the provider"),
        pytest.param(SOLVE, losing_docker_once, "", id="lost keys"),
        pytest.param(SOLVE, dying_once, "", id="death under the agent"),
        pytest.param(SOLVE, dying_once, SEPARATE, id="death, with a separate verifier"),
        pytest.param("has-session", dying_once, SEPARATE, id="death that the agent takes calmly"),
        pytest.param("test-stdout.txt", dying_once, "", id="under the verifier"),
    ],
)
async def test_a_failure_of_the_sandbox_is_run_again(client, harbor, tmp_path, step, action, config):
    Sandbox.before[step] = action
    task = write_task(tmp_path / "t", config=config)

    episode = await client.run_episode(task, harbor(), retries=1, **PENALTIES)

    assert (episode.attempts, episode.reward_score) == (2, 1)
    assert [attempt.stop_reason for attempt in episode.earlier_attempts] == ["infrastructure"]


async def test_a_death_that_ends_in_the_agents_timeout_is_no_timeout(client, harbor, tmp_path):
    async def die_and_hang(sandbox):
        await sandbox.kill()
        await asyncio.sleep(600)

    Sandbox.before[SOLVE] = die_and_hang
    task = write_task(tmp_path / "t", config="[agent]\ntimeout_sec = 3")

    episode = await client.run_episode(task, harbor(), **PENALTIES)

    assert (episode.stop_reason, episode.reward_score) == ("infrastructure", None)


class NoUser(Sandbox):
    async def exec(self, command, user=None, **options):
        if user is None and (self.root / "app" / "answer").exists() and command == "exit 0":
            return ExecResult(return_code=1, stdout="unable to find user agent")
        return await super().exec(command, user=user, **options)


class NoShell(Sandbox):
    async def exec(self, command, **options):
        if (self.root / "app" / "answer").exists() and command == "exit 0":
            return ExecResult(return_code=127, stdout="bash: executable file not found in $PATH")
        return await super().exec(command, **options)


@pytest.mark.parametrize(
    ("sandbox", "then"),
    [(NoUser, "true"), (NoShell, "true"), (Sandbox, "mv /app /elsewhere; touch /app")],
)
async def test_a_sandbox_that_the_agent_has_changed_is_still_graded(
    client, config_for, tmp_path, sandbox, then
):
    programs = {"claude": stand_in(f"{SOLVE}; {then}")}
    task = write_task(tmp_path / "t", verifier=giving({"reward": 0.5}), config=SEPARATE, programs=programs)
    runner = HarborRunner("claude-code", sandbox, config=config_for("claude-code"))

    episode = await client.run_episode(task, runner, **PENALTIES)

    assert (episode.stop_reason, episode.reward_score) == ("done", 0.5)


@pytest.mark.parametrize("first_keys", ["a\0\n", "tmux kill-server\n"])
async def test_keys_that_break_the_terminal_are_the_policys(client, gateway, harbor, tmp_path, first_keys):
    commands = [{"keystrokes": keys, "duration": 1} for keys in (first_keys, f"{SOLVE}\n")]
    reply = json.dumps({"analysis": "", "plan": "", "commands": commands})
    gateway.engine.script = lambda body: gateway.encode(f"{reply}<|im_end|>")

    episode = await client.run_episode(write_task(tmp_path / "t"), harbor(), max_turns=3, **PENALTIES)

    assert (episode.stop_reason, episode.reward_score) == ("done", 0)
    assert episode.metadata["agent_exit_status"] == 1


class Direct(Terminus2):
    command = None

    async def run(self, instruction, environment, context):
        await self._llm.call(instruction)
        await environment.exec(self.command, timeout_sec=1)


@pytest.mark.parametrize(
    ("command", "ending"),
    [("sleep 600", ("timeout", -1)), ("echo \ud800", ("done", 0)), ("x" * 2**17, ("done", 0))],
    ids=["slow", "half a pair", "long"],
)
async def test_a_command_that_cannot_finish_is_the_policys(client, config_for, tmp_path, command, ending):
    Direct.command = command
    runner = HarborRunner(Direct, Sandbox, config=config_for("terminus-2"))

    episode = await client.run_episode(write_task(tmp_path / "t"), runner, **PENALTIES)

    assert (episode.stop_reason, episode.reward_score) == ending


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


async def test_a_failing_verifier_is_warned_of_once_and_not_given_the_agents_error(
    client, harbor, tmp_path, caplog
):
    tasks = [
        write_task(tmp_path / "bad", verifier="exit 1", programs={"claude": stand_in("echo Oops; exit 3")}),
        write_task(tmp_path / "good", programs={"claude": stand_in()}),
    ]

    batch = await client.run_batch(tasks, harbor("claude-code"), n=2)

    assert caplog.text.count("If the policy can cause it") == 1
    assert "verifier/test-stdout.txt" in batch.episodes[0].error
    assert "Oops" not in batch.episodes[0].error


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


async def test_the_agents_timeout_is_one_on_a_ray_worker_too(client, harbor, tmp_path):
    task = write_task(
        tmp_path / "t", config="[agent]\ntimeout_sec = 5", programs={"claude": stand_in("sleep 600")}
    )
    runner = pickle.loads(pickle.dumps(harbor("claude-code")))

    async def worker(**arguments):
        return await ray._until(threading.Event(), runner, arguments)

    episode = await client.run_episode(task, worker, **PENALTIES)

    assert (episode.stop_reason, episode.reward_score) == ("timeout", -1)


@pytest.mark.parametrize(
    ("step", "phase"), [("tmux new-session", "the sandbox's start"), ("test-stdout.txt", "the verifier")]
)
async def test_time_that_runs_out_outside_the_agent_is_the_infrastructures(
    client, harbor, tmp_path, step, phase
):
    Sandbox.before[step] = lambda sandbox: asyncio.sleep(600)

    episode = await client.run_episode(write_task(tmp_path / "t"), harbor(), timeout=8, **PENALTIES)

    assert (episode.status, episode.stop_reason, episode.reward_score) == ("failed", "infrastructure", None)
    assert f"The time ran out in {phase}" in episode.error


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


@pytest.mark.parametrize(
    ("is_visible", "cause"), [(True, "readyz cannot be reached"), (False, "sandbox cannot connect")]
)
async def test_an_agent_that_loses_the_gateway_is_not_graded(
    start_gateway, harbor, tmp_path, monkeypatch, is_visible, cause
):
    if not is_visible:
        monkeypatch.setattr(
            "client_sdk.runners.harbor.trials.outage_of", lambda session: asyncio.sleep(0, "No such host")
        )
    task = write_task(tmp_path / "t", programs={"claude": stand_in("exit 1")})
    async with AsyncExitStack() as route:
        link = await route.enter_async_context(Link(0))
        Sandbox.before["exit 0"] = lambda sandbox: route.aclose()
        async with (
            start_gateway("qwen3", public_url=f"http://127.0.0.1:{link.port}") as gateway,
            GatewayClient(gateway.url) as client,
        ):
            link.target_port = urlsplit(gateway.url).port
            gateway.engine.script = policy(gateway)

            episode = await client.run_episode(task, harbor("claude-code"), **PENALTIES)

    assert (episode.stop_reason, len(episode.trajectories)) == ("infrastructure", 1)
    assert cause in episode.error
