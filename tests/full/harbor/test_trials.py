"""Real trials that go well: their tokens, their reward and their logs."""

import json
import os
from pathlib import Path

import pytest

from client_sdk.runners.harbor import HarborRunner
from tests.full.harbor.sandbox import Sandbox
from tests.full.harbor.tasks import CHECK, SOLVE, giving, stand_in, write_step, write_task
from tools.support.gateway import trained_ids


@pytest.mark.parametrize(
    ("agent", "protocol", "turns"),
    [
        ("terminus-2", None, 3),
        ("terminus-2", "anthropic_messages", 3),
        ("mini-swe-agent", None, 2),
        ("mini-swe-agent", "openai_responses", 2),
    ],
)
async def test_a_trial_is_one_exact_row_with_the_verifiers_reward(
    client, gateway, harbor, tmp_path, agent, protocol, turns
):
    episode = await client.run_episode(write_task(tmp_path / "sum"), harbor(agent, model_api_format=protocol))

    assert (episode.error, episode.stop_reason, episode.reward_score) == (None, "done", 1.0)
    (row,) = episode.trajectories
    log = gateway.engine.log
    assert len(log) == turns
    assert trained_ids(row) == [token for exchange in log for token in exchange.ids]
    assert [*row.prompt_ids, *row.response_ids] == log[-1].prompt + log[-1].ids
    result = json.loads(Path(episode.metadata["trial_dir"], "result.json").read_text())
    assert result["agent_info"]["name"] == agent


async def test_trials_at_once_keep_to_their_own_sessions_and_sandboxes(client, harbor, tmp_path):
    verifier = "cp /app/answer $REWARD.txt"
    tasks = [write_task(tmp_path / f"t{n}", f"echo {n} >> /app/answer", verifier) for n in range(3)]
    runner = harbor()
    variables = dict(os.environ)

    batch = await client.run_batch(tasks, runner, n=2)

    assert [episode.reward_score for episode in batch.episodes] == [0, 0, 1, 1, 2, 2]
    for episode in batch.episodes:
        (row,) = episode.trajectories
        assert len(row.turns) == 3
        assert f"echo {episode.sample_index} >>" in row.messages[0]["content"]
        assert episode.session_id[:12] in episode.metadata["trial_dir"]
    assert dict(os.environ) == variables


@pytest.mark.parametrize(
    ("numbers", "reward", "metrics"),
    [
        ({"style": 0.25, "reward": 0.5, "passed": 3}, 0.5, {"style": 0.25, "passed": 3}),
        ({"accuracy": 0.75}, 0.75, {}),
        ({"reward": 0}, 0, {}),
    ],
)
async def test_the_verifiers_other_numbers_are_metrics(client, harbor, tmp_path, numbers, reward, metrics):
    episode = await client.run_episode(write_task(tmp_path / "t", verifier=giving(numbers)), harbor())

    assert (episode.reward_score, episode.reward_metrics) == (reward, metrics)


async def test_of_several_numbers_none_is_taken_for_the_reward(client, harbor, tmp_path, caplog):
    task, runner = write_task(tmp_path / "t", verifier=giving({"a": 1, "b": 0.5})), harbor()

    def scorer(extra_info):
        return extra_info["runner_reward_info"]["metrics"]["b"]

    plain = await client.run_episode(task, runner)
    scored = await client.run_episode(task, runner, scorer=scorer)

    assert (plain.reward_score, plain.reward_metrics, scored.reward_score) == (None, {"a": 1, "b": 0.5}, 0.5)
    assert caplog.text.count('no "reward"') == 1


@pytest.mark.parametrize(
    ("second_verifier", "stop_reason", "reward"),
    [(giving({"reward": 0.5}), "done", 0.75), ("exit 1", "infrastructure", None)],
)
async def test_a_task_of_steps_earns_their_mean_or_nothing(
    client, harbor, tmp_path, second_verifier, stop_reason, reward
):
    task = write_task(tmp_path / "t", config='[[steps]]\nname = "a"\n[[steps]]\nname = "b"')
    write_step(tmp_path / "t" / "steps" / "a", SOLVE, CHECK)
    write_step(tmp_path / "t" / "steps" / "b", "true", second_verifier)

    episode = await client.run_episode(task, harbor())

    assert episode.stop_reason == stop_reason
    assert [row.reward_score for row in episode.trajectories] == [reward, reward]


async def test_the_verifier_keeps_its_own_judge_and_the_agent_never_sees_it(
    client, harbor, tmp_path, monkeypatch
):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "the-real-key")
    task = write_task(
        tmp_path / "t",
        verifier="env > /logs/verifier/variables; env | grep -c the-real-key > $REWARD.txt",
        config='[verifier.env]\nANTHROPIC_API_KEY = "${ANTHROPIC_API_KEY}"',
        programs={"claude": stand_in("env | grep -c the-real-key > /logs/agent/real; true")},
    )

    episode = await client.run_episode(task, harbor("claude-code"))

    logs = Path(episode.metadata["trial_dir"])
    assert (episode.reward_score, (logs / "agent" / "real").read_text()) == (1, "0\n")
    assert episode.session_id in (logs / "agent" / "variables").read_text()
    seen = (logs / "verifier" / "variables").read_text()
    assert episode.session_id not in seen
    assert "ROLLOUT_SESSION_KEY" not in seen


async def test_logs_go_to_the_cache_and_not_the_working_directory(client, config_for, tmp_path, monkeypatch):
    write_task(tmp_path / "work" / "t")
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    runner = HarborRunner("terminus-2", Sandbox, config=config_for("terminus-2"))

    episode = await client.run_episode({"task": "t"}, runner)

    assert Path(episode.metadata["trial_dir"]).parent == tmp_path / "cache/rollout-gateway/harbor-trials"
    assert [path.name for path in Path().iterdir()] == ["t"]
