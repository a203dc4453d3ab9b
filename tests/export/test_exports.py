import random
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from client_sdk import Batch
from client_sdk.export import RowTooLong, to_arrays, to_skyrl, to_slime, to_trl, to_verl_queue
from tests.export.sharing import assert_shares_nothing, nested_batch
from tests.export.support import batch_of, episode, mixed_batch, row

queue = partial(to_verl_queue, global_steps=3)
arrays = partial(to_arrays, pad_token_id=99)
EXPORTS = [to_trl, to_slime, to_skyrl, arrays, queue]


def test_importing_needs_no_trainer():
    modules = "client_sdk.export, client_sdk.export.verl_hook, client_sdk.export.slime_hook"
    code = f"import sys, {modules}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not set(loaded.split()) & {"torch", "transformers", "trl", "verl", "ray", "gateway_service"}


def test_trl_gets_one_row_an_episode_and_hears_what_is_left_out(caplog):
    assert to_trl(mixed_batch()) == {
        "prompt_ids": [[1, 2], [1, 2, 10], [0]],
        "completion_ids": [[3, 4, 5, 6], [11], [0]],
        "logprobs": [[-3 / 64, 0, 0, -6 / 64], [-11 / 64], [0]],
        "env_mask": [[1, 0, 0, 1], [1], [0]],
        "episode_reward": [1, 0, None],
        "episode_status": ["ok", "ok", "failed"],
        "episode_stop_reason": [None] * 3,
        "episode_agent": [None] * 3,
        "episode_metrics": [{"acc": 1}, {"acc": 0}, {}],
        "episode_metadata": [{"case": 7}, {}, {}],
        "left_out_tokens": [2, 0, 2],
    }
    assert "leaves out 2 sampled tokens of 1 scored episode:" in caplog.text


def test_arrays_count_an_episode_once_and_leave_failures_out():
    assert {name: array.tolist() for name, array in arrays(mixed_batch()).items()} == {
        "input_ids": [[7, 8, 9, 99, 99, 99], [1, 2, 3, 4, 5, 6], [1, 2, 10, 11, 99, 99]],
        "attention_mask": [[1, 1, 1, 0, 0, 0], [1] * 6, [1, 1, 1, 1, 0, 0]],
        "loss_mask": [[0, 1, 1, 0, 0, 0], [0, 0, 1, 0, 0, 1], [0, 0, 0, 1, 0, 0]],
        "logprobs": [
            [0, -8 / 64, -9 / 64, 0, 0, 0],
            [0, 0, -3 / 64, 0, 0, -6 / 64],
            [0, 0, 0, -11 / 64, 0, 0],
        ],
        "rewards": [1, 1, 0],
        "advantages": [0.5, 0.5, -0.5],
        "episode_index": [0, 0, 1],
        "agent_index": [-1] * 3,
        "token_rewards": [[0, 0, 1, 0, 0, 0], [0, 0, 0, 0, 0, 1], [0] * 6],
        "token_advantages": [[0, 0.5, 0.5, 0, 0, 0], [0, 0, 0.5, 0, 0, 0.5], [0, 0, 0, -0.5, 0, 0]],
        "row_index": [1, 0, 0],
        "temperatures": [[1] * 6] * 3,
        "turn_index": [[-1, 0, 0, -1, -1, -1], [-1, -1, 0, 0, 0, 0], [-1, -1, -1, 0, -1, -1]],
    }


def test_arrays_of_a_batch_with_no_score_are_empty():
    assert arrays(batch_of(episode(None)))["input_ids"].shape == (0, 0)


def test_slime_rows_of_one_episode_share_its_id_and_whole_reward():
    samples = to_slime(Batch([*mixed_batch().episodes, episode(2.0, group="other")]))
    names = ("group_index", "rollout_id", "reward", "status", "remove_sample", "tokens", "loss_mask")
    assert [tuple(sample[name] for name in names) for sample in samples] == [
        (0, 0, 1, "completed", False, [7, 8, 9], [1, 1]),
        (0, 0, 1, "completed", False, [1, 2, 3, 4, 5, 6], [1, 0, 0, 1]),
        (0, 1, 0, "truncated", False, [1, 2, 10, 11], [1]),
        (0, 2, 0.5, "aborted", True, [0, 0], [0]),
        (1, 3, 2, "completed", False, [1, 2, 3, 4, 5], [1, 1, 1]),
    ]
    assert (samples[1]["response"], samples[1]["weight_versions"]) == ("main", ["7"])
    assert samples[1]["metadata"]["episode"]["metadata"] == {"case": 7}


def test_skyrl_placeholder_keeps_the_baseline():
    output = to_skyrl(mixed_batch())
    assert output["rewards"] == [1, 0, 0.5]
    assert output["loss_masks"] == [[1, 0, 0, 1], [1], [0]]
    assert output["stop_reasons"] == ["stop", "length", "stop"]
    assert output["rollout_metrics"]["gateway/tokens/left_out"] == 4


def test_skyrl_steps_end_on_the_main_row():
    output = to_skyrl(mixed_batch(), step_wise=True)
    assert output["response_ids"] == [[8, 9], [3, 4, 5, 6], [11], [0]]
    assert output["is_last_step"] == [False, True, True, True]
    assert [name.to_string() for name in output["trajectory_ids"]] == ["g_0", "g_0", "g_1", "g_2"]


def test_inputs_that_came_repeated_are_grouped_by_the_trainers_ids():
    rewards = [1.0, None, 0.0, 4.0, None]
    episodes = [episode(reward, group=str(index)) for index, reward in enumerate(rewards)]
    names = [SimpleNamespace(instance_id=name) for name in "aaabb"]
    assert to_skyrl(episodes, trajectory_ids=names)["rewards"] == [1, 0.5, 0, 4, 4]
    assert queue(episodes, uids="aaabb").keys == ["a_0_0", "a_2_0", "b_0_0"]


def test_a_stand_in_does_not_make_equal_rewards_look_mixed():
    batch = batch_of(episode(0.1), episode(0.1), episode(0.1), episode(None))
    assert set(to_skyrl(batch)["rewards"]) == {0.1}


def test_verl_queue_puts_main_last_and_leaves_failures_out():
    records = queue(mixed_batch())
    assert (records.keys, records.statuses) == (["g_0_0", "g_0_1", "g_1_0"], {"g": "finished"})
    main = records.fields[1]
    assert main["input_ids"].tolist() == [1, 2, 3, 4, 5, 6]
    assert main["loss_mask"].tolist() == main["response_mask"].tolist() == [1, 0, 0, 1]
    assert [fields["rm_scores"].tolist() for fields in records.fields] == [[0, 1], [0, 0, 0, 1], [0]]
    assert main["extra_fields"]["reward_extra_info"] == {"acc": 1}
    assert records.tags[1] == {
        "status": "success",
        "prompt_len": 2,
        "response_len": 4,
        "seq_len": 6,
        "global_steps": 3,
        "min_global_steps": 2,
        "max_global_steps": 2,
    }


def test_verl_queue_ends_an_episode_on_a_row_that_trains():
    records = queue([episode(1.0, row(mask=[0, 0, 0]), row(response=[8], kind="branch"))])
    assert records.fields[-1]["responses"].tolist() == [8]


def test_verl_queue_masks_an_episode_left_alone_and_fails_a_group_with_none():
    lone, dead, single = [episode(1.0), episode(None)], [episode(None, group="d")], [episode(1.0, group="s")]
    records = queue(lone + dead + single)
    assert records.statuses == {"g": "finished", "d": "failure", "s": "finished"}
    assert [fields["loss_mask"].tolist() for fields in records.fields] == [[0, 0, 0], [1, 1, 1]]
    assert records.fields[0]["extra_fields"]["left_out_tokens"] == 3
    assert lone[0].main.response_mask == [1, 1, 1]


def test_verl_queue_gives_every_row_every_dataset_column():
    first, second = queue([episode(1.0, sample={"a": 1}), episode(0.0, sample={"b": 2, "prompts": 3})]).fields
    assert (first["a"], first["b"], second["a"], second["b"]) == (1, None, None, 2)
    assert second["prompts"].tolist() == [1, 2]


def test_an_episode_masked_as_unfinished_still_counts():
    batch = batch_of(episode(0.0, row(mask=[0, 0, 0]), finished=False), episode(1.0))
    assert to_trl(batch)["episode_reward"] == to_skyrl(batch)["rewards"] == [0, 1]
    assert arrays(batch)["advantages"].tolist() == [-0.5, 0.5]
    assert [fields["loss_mask"].sum() for fields in queue(batch).fields] == [0, 3]
    assert [sample["status"] for sample in to_slime(batch)] == ["completed"] * 2


@pytest.mark.parametrize("export", EXPORTS)
@pytest.mark.parametrize(("part", "fitting"), [("prompt", 3), ("response", 4)])
def test_a_row_one_token_too_long_is_an_error(export, part, fitting):
    export(mixed_batch(), **{f"max_{part}_length": fitting})
    with pytest.raises(
        RowTooLong, match=f"{part} of {fitting} tokens, and max_{part}_length is {fitting - 1}"
    ):
        export(mixed_batch(), **{f"max_{part}_length": fitting - 1})


@pytest.mark.parametrize(
    ("limits", "responses", "reasons", "left_out"),
    [
        ({"max_response_length": 2, "overlong": "truncate"}, [[3, 4], [11]], ["length", "length"], 3),
        ({"max_response_length": 2, "overlong": "drop"}, [[0], [11]], ["stop", "length"], 4),
        ({"max_prompt_length": 2, "overlong": "truncate"}, [[3, 4, 5, 6], [0]], ["stop", "stop"], 3),
    ],
)
def test_a_stated_policy_keeps_the_reward_and_counts_the_loss(limits, responses, reasons, left_out):
    output = to_skyrl(mixed_batch().episodes[:2], **limits)
    assert (output["response_ids"], output["stop_reasons"], output["rewards"]) == (responses, reasons, [1, 0])
    assert output["rollout_metrics"]["gateway/tokens/left_out"] == left_out


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: to_trl([]), "no episodes"),
        (lambda: to_trl("batch.jsonl"), "Batch.load"),
        (lambda: to_trl(mixed_batch().groups), "Batch.from_groups"),
        (lambda: to_trl(mixed_batch(), overlong="cut"), "overlong must be"),
        (lambda: to_trl(mixed_batch(), max_response_length=0), "at least 1"),
        (lambda: to_trl(mixed_batch(), max_length=9), "max_length"),
        (lambda: to_arrays(mixed_batch(), pad_token_id=None), "eos_token_id"),
        (lambda: arrays([episode(1.0)]), "assign_advantages"),
        (lambda: queue(mixed_batch(), uids=["a"]), "1 ids for 3 episodes"),
        (lambda: queue([episode(1.0, sample={"uid": "a_b"})]), "underscore"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def random_batch(rng):
    def random_row(kind):
        length = rng.randint(1, 9)
        prompt = rng.choices(range(1, 50), k=rng.randint(1, 6))
        return row(prompt, rng.choices(range(1, 50), k=length), rng.choices([0, 1], k=length), kind)

    def random_episode():
        rows = map(random_row, ["main"] + ["branch"] * rng.randint(0, 2))
        return episode(rng.choice([0.0, 0.5, 1.0, None]), *rows, group=rng.choice("abc"))

    return batch_of(*(random_episode() for _ in range(12)))


def trained(ids, mask, logprobs):
    """Each trained token with all that came before it. `mask` and `logprobs` line up with the end."""
    start = len(ids) - len(mask)
    return [(tuple(ids[: start + at + 1]), logprobs[at]) for at in np.flatnonzero(mask)]


@pytest.mark.parametrize("seed", range(25))
def test_each_sampled_token_is_exported_once_after_its_own_context(seed):
    batch = random_batch(random.Random(seed))
    rows = [r for e in batch.episodes if e.scored for r in e.trajectories]
    expected = [(r.prompt_ids + r.response_ids, r.response_mask, r.response_logprobs) for r in rows]
    padded, sky = arrays(batch), to_skyrl(batch, step_wise=True)
    sky_ids = map(list.__add__, sky["prompt_token_ids"], sky["response_ids"])
    for exported in (
        zip(*(padded[name].tolist() for name in ("input_ids", "loss_mask", "logprobs")), strict=True),
        zip(sky_ids, sky["loss_masks"], sky["rollout_logprobs"], strict=True),
        [(s["tokens"], s["loss_mask"], s["rollout_log_probs"]) for s in to_slime(batch)],
    ):
        assert sorted(t for r in exported for t in trained(*r)) == sorted(
            t for r in expected for t in trained(*r)
        )
    trl = to_trl(batch)
    sampled = sum(sum(r.response_mask) for e in batch.episodes for r in e.trajectories)
    assert sum(map(sum, trl["env_mask"])) + sum(trl["left_out_tokens"]) == sampled


@pytest.mark.parametrize("export", EXPORTS)
def test_a_batch_with_nothing_scored_gives_a_warning(export, caplog):
    export(mixed_batch())
    assert "No episode is scored" not in caplog.text
    export(batch_of(episode(None)))
    assert caplog.text.count("No episode is scored") == 1


@pytest.mark.parametrize("export", [*EXPORTS, partial(to_skyrl, step_wise=True)])
@pytest.mark.parametrize("limits", [{}, {"max_response_length": 2, "overlong": "truncate"}])
def test_a_change_to_one_part_of_an_output_changes_nothing_else(export, limits):
    batch = nested_batch()
    assert_shares_nothing(export(batch, **limits), batch)


def test_skyrl_rows_do_not_share_the_trainers_ids():
    batch = nested_batch()
    names = [SimpleNamespace(instance_id=one.group_id) for one in batch.episodes]
    output = to_skyrl(batch, trajectory_ids=names, step_wise=True)
    assert output["trajectory_ids"][:3] == [names[0], names[0], names[1]]
    assert_shares_nothing(output, names)
