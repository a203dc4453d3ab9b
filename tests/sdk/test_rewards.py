import json
import math

import numpy as np
import pytest

from client_sdk import SubgoalFraction, SubgoalLadder, TaskResult, compute_score
from tests.sdk.agents import REPLY, chat, giving, user


class Fixed:
    def __init__(self, value):
        self.value = value

    def reward(self, result):
        return self.value


def test_numpy_scalars_are_taken():
    result = TaskResult(reward=np.float32(0.5), accuracy=np.int64(1), finished=np.True_)
    assert [(value, type(value)) for value in (result.reward, result.accuracy, result.finished)] == [
        (0.5, float),
        (1.0, float),
        (True, bool),
    ]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("reward", math.nan),
        ("reward", np.float32("inf")),
        ("reward", "1"),
        ("reward", np.ones(2)),
        ("accuracy", -math.inf),
        ("finished", "false"),
        ("extra_info", [1]),
    ],
)
def test_a_bad_field_is_refused_by_name(name, value):
    with pytest.raises((TypeError, ValueError), match=f"TaskResult.{name}"):
        TaskResult(**{name: value})


@pytest.mark.parametrize("value", [None, {"reward": 1.0}, 1.0])
async def test_another_return_value_fails_with_the_right_form(client, value):
    episode = await client.run_episode({}, giving(value))
    assert (episode.status, episode.reward_score) == ("failed", None)
    assert "Return TaskResult(reward=1.0" in episode.error


async def test_only_scored_episodes_make_the_baseline(client):
    async def runner(*, session, repeat_index):
        await chat(session)
        return TaskResult(reward=[1, 0, None, math.nan][repeat_index])

    batch = await client.run_batch([{}], runner, n=5)
    assert [episode.status for episode in batch.episodes] == ["ok", "ok", "ok", "failed", "failed"]
    assert [episode.advantage for episode in batch.episodes] == [0.5, -0.5, None, None, None]
    assert batch.summary()["reward/mean"] == 0.5
    assert "IndexError" in batch.episodes[4].error
    assert "test_rewards.py" in batch.episodes[4].error


async def test_an_episode_with_three_rows_counts_once(client):
    async def runner(*, session, repeat_index):
        for topic in "abc" if repeat_index == 0 else "a":
            await chat(session, user(topic))
        return TaskResult(reward=1 - repeat_index, accuracy=1, finished=True)

    many, one = (await client.run_batch([{}], runner, n=2)).episodes
    assert (many.advantage, one.advantage) == (0.5, -0.5)
    labels = [(row.reward_score, row.reward_metrics, row.finished) for row in many.trajectories]
    assert labels == [(1.0, {"acc": 1.0}, True)] * 3


async def test_a_reward_without_a_row_stays_out_of_the_mean(client, caplog):
    async def runner(*, session, repeat_index):
        if repeat_index:
            await chat(session)
        return TaskResult(reward=1 if repeat_index else 100)

    silent, other = (await client.run_batch([{}], runner, n=2)).episodes
    assert (silent.status, silent.reward_score, silent.trajectories) == ("failed", None, [])
    assert "no reply from the model" in silent.error
    assert other.advantage == 0
    assert "one scored episode of 2" in caplog.text


async def test_advantages_can_be_assigned_anew(client):
    batch = await client.run_batch([{}], giving(*[TaskResult(0.1)] * 3, TaskResult()), n=4)
    assert [episode.advantage for episode in batch.episodes] == [0, 0, 0, None]
    batch.groups[0].assign_advantages(lambda rewards: np.arange(len(rewards)))
    assert [episode.advantage for episode in batch.episodes] == [0, 1, 2, None]


async def test_masking_touches_only_what_is_known_to_be_unfinished(client):
    runner = giving(TaskResult(0, finished=False), TaskResult(3, finished=None), TaskResult(3, finished=True))
    batch = await client.run_batch([{}], runner, n=3, mask_unfinished_episode=True)
    assert [sum(episode.main.response_mask) for episode in batch.episodes] == [0, 3, 3]
    assert [episode.advantage for episode in batch.episodes] == [-2, 1, 1]
    assert batch.episodes[0].dropped == {"unfinished": 3}
    assert sum((await client.run_episode({}, runner)).main.response_mask) == 3


@pytest.mark.parametrize("is_async", [False, True])
async def test_the_scorer_sees_everything_and_owns_reward_and_metrics(client, is_async):
    seen = {}

    def scorer(**arguments):
        seen.update(arguments)
        odd = {"nan": math.nan, "text": "1", "nested": {"a": 1}, "finished": True, "reward": 9}
        return {"score": 0.25, "accuracy": np.float32(0.5), "passed": True, **odd}

    async def async_scorer(**arguments):
        return scorer(**arguments)

    sample = {"data_source": "quiz", "ground_truth": 42, "extra_info": {"split": "train"}}
    result = TaskResult(1, 1, False, {"trace": [1]})
    episode = await client.run_episode(sample, giving(result), scorer=async_scorer if is_async else scorer)
    info = {"reward": 1, "finished": False, "metrics": {"acc": 1}, "reward_context": {"trace": [1]}}
    assert seen == {
        "data_source": "quiz",
        "ground_truth": 42,
        "solution_str": REPLY,
        "extra_info": {"split": "train", "messages": episode.main.messages, "runner_reward_info": info},
    }
    assert (episode.reward_score, episode.reward_metrics) == (0.25, {"acc": 0.5, "passed": 1.0})
    assert episode.result == result


@pytest.mark.parametrize(
    "scorer", [lambda: 1 / 0, lambda: None, lambda: math.nan, lambda: {"reward": 1}, lambda: {"score": "1"}]
)
async def test_a_scorer_that_fails_never_falls_back(client, scorer):
    episode = await client.run_episode({}, giving(TaskResult(1, 1)), scorer=scorer)
    assert (episode.status, episode.reward_score, episode.reward_metrics) == ("failed", None, {})
    assert episode.error.startswith("The scorer failed")
    assert episode.main.reward_score is None


@pytest.mark.parametrize("reward", [0.5, None])
async def test_the_pass_through_scorer_changes_nothing(client, reward):
    episode = await client.run_episode({}, giving(TaskResult(reward, 1)), scorer=compute_score)
    assert (episode.status, episode.reward_score, episode.reward_metrics) == ("ok", reward, {"acc": 1})


async def test_reserved_keys_of_extra_info_are_ignored(client):
    extra_info = {"reward": 9, "acc": object(), "finished": "no", "case": np.int64(7)}
    episode = await client.run_episode({}, giving(TaskResult(1, None, True, extra_info)))
    assert json.dumps(episode.metadata) == '{"case": 7, "reward": 1.0, "finished": true}'


CYCLE = []
CYCLE.append(CYCLE)


@pytest.mark.parametrize("value", [object(), CYCLE, math.nan, "\ud83d", "é" * 32_765], ids=range(5))
async def test_extra_info_that_cannot_be_kept_is_left_out_with_a_warning(client, caplog, value):
    episode = await client.run_episode({}, giving(TaskResult(1, 0, True, {"x": value})))
    assert (episode.status, episode.metadata) == ("ok", {"reward": 1, "acc": 0, "finished": True})
    assert "left out of its metadata" in caplog.text


async def test_extra_info_of_exactly_64_kib_is_kept(client):
    extra_info = {"x": "é" * 32_764}
    assert (await client.run_episode({}, giving(TaskResult(extra_info=extra_info)))).metadata == extra_info


@pytest.mark.parametrize(
    ("extra_info", "fraction", "rung"),
    [
        ({}, 0, 0),
        ({"success": True, "subgoals": [False]}, 1, 1),
        ({"success": False, "subgoals": []}, 0, 0),
        ({"subgoals": [True, False]}, 0.5, 0.2),
        ({"subgoals": {"a": True, "b": True, "c": False}}, 2 / 3, 0.6),
        ({"subgoals": np.array([False, True, True])}, 2 / 3, 0),
    ],
)
def test_the_stock_adapters(extra_info, fraction, rung):
    result = TaskResult(extra_info=extra_info)
    assert (SubgoalFraction().reward(result), SubgoalLadder().reward(result)) == (fraction, rung)


@pytest.mark.parametrize(
    "extra_info", [{"success": "false"}, {"subgoals": [{"passed": False}]}, {"subgoals": "ab"}]
)
def test_what_is_merely_truthy_earns_no_reward(extra_info):
    with pytest.raises(TypeError, match="must be"):
        SubgoalFraction().reward(TaskResult(extra_info=extra_info))


def test_a_ladder_must_rise():
    with pytest.raises(ValueError, match="rise"):
        SubgoalLadder([0.6, 0.2])


@pytest.mark.parametrize("vector", [[0, 0.5, 1], np.array([0, 0.5, 1], np.float32)])
async def test_a_vector_gives_its_mean_and_keeps_its_parts(client, vector):
    episode = await client.run_episode({}, giving(TaskResult(9)), reward_adapter=Fixed(vector))
    assert (episode.reward_score, episode.reward_components) == (0.5, [0, 0.5, 1])


@pytest.mark.parametrize("value", [[], [1, math.nan], [[1]], "1", math.inf, {"a": 1}])
async def test_a_bad_value_from_an_adapter_fails_the_episode(client, value):
    episode = await client.run_episode({}, giving(TaskResult(1)), reward_adapter=Fixed(value))
    assert (episode.status, episode.reward_score) == ("failed", None)
    assert episode.error.startswith("The reward adapter failed")


async def test_one_batch_mixes_domains_and_the_caller_overrides_their_adapters(client):
    runners = {domain: giving(TaskResult(9)) for domain in ("code", "math", "chat")}
    runners["code"].reward_adapter, runners["math"].reward_adapter = Fixed(1), Fixed(2)

    async def rewards(**options):
        samples = [{"data_source": domain} for domain in (*runners, "unknown")]
        return [
            episode.reward_score for episode in (await client.run_batch(samples, runners, **options)).episodes
        ]

    assert await rewards() == [1, 2, 9, None]
    assert await rewards(reward_adapter={"math": Fixed(3)}) == [1, 3, 9, None]
    assert await rewards(reward_adapter=Fixed(4), scorer=compute_score) == [4, 4, 4, None]


@pytest.mark.parametrize("kind", [SubgoalFraction, SubgoalLadder])
def test_a_stock_adapter_warns_once_when_it_has_nothing_to_read(kind, caplog):
    adapter = kind()
    adapter.reward(TaskResult(extra_info={"success": False}))
    assert caplog.text == ""
    assert [adapter.reward(TaskResult(reward=1)) for _ in range(2)] == [0, 0]
    assert caplog.text.count('neither "success" nor "subgoals"') == 1
