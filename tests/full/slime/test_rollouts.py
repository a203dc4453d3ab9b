"""What holds for both trainers, in each of their rollout loops."""

import pytest
from tokenizers import Tokenizer

from client_sdk.export import push_weights
from tests.export.support import AGENTS, debate
from tests.full.slime.policy import assert_sampled_from, rows_of
from tests.full.slime.trainers import ADMIN_KEY, DYNAMIC, Miles, Slime, only, write_prompts

SLIME_ASYNC = "--rollout-function-path slime.rollout.fully_async_rollout.generate_rollout_fully_async"
MILES_OLDER = "--rollout-function-path miles.rollout.sglang_rollout.generate_rollout"
FILTER = "--dynamic-sampling-filter-path client_sdk.export.slime_hook.keep_group"


def column(rows, name):
    return [row[name] for row in rows]


def test_steps_train_on_the_weights_that_were_last_pushed(start, servers, models):
    trainer = start(["fork 0 fail", "4 none 2"])
    before = rows_of(trainer.step(0))
    assert column(before, "sample_indices") == [0, 0, 1, 2, 3, 4, 5]
    assert column(before, "rewards") == [0.5, 0.5, -0.5, 0, 1, 0, -1]
    assert [any(row["loss_masks"]) for row in before] == [True, True, True, False, True, False, True]
    assert_sampled_from(models.old, before, and_not=models.new)

    push_weights(servers.worker, models.new, "1", admin_key=ADMIN_KEY)
    assert_sampled_from(models.new, rows_of(trainer.step(1)), and_not=models.old)


def test_each_agent_has_its_own_baseline_and_the_frozen_one_no_row(start, servers, models):
    trainer = start(["1,10 0,14 fail", "3,0 3,3 0,3"], runner=debate, agents=AGENTS)
    push_weights(servers.worker, models.new, "1", admin_key=ADMIN_KEY)
    rows = rows_of(trainer.step())
    decode = Tokenizer.from_file(f"{models.old}/tokenizer.json").decode
    asked = [decode(list(map(int, row["tokens"]))).partition("user\n")[2].partition("\n")[0] for row in rows]
    assert asked == ["Criticize", "Solve"] * 2 + [""] + ["Criticize", "Solve"] * 3
    assert column(rows, "rewards") == [-2, 0.5, 2, -0.5, 0, -2, 1, 1, 1, 1, -2]
    assert_sampled_from(models.new, rows, and_not=models.old)


@pytest.mark.parametrize(("kind", "flags"), [only(Slime, ""), only(Miles, ""), only(Miles, MILES_OLDER)])
def test_equal_groups_are_filtered_and_the_rest_is_aborted(start, flags):
    trainer = start(
        ["hang", "1 1 fail", "1 0 2", "fork 0 2"], f"{DYNAMIC} {FILTER} {flags} --over-sampling-batch-size 4"
    )
    assert column(rows_of(trainer.step()), "sample_indices") == [6, 7, 8, 9, 9, 10, 11]
    assert trainer.run(trainer.client.list_sessions()) == []


@pytest.mark.parametrize(
    ("kind", "flags", "cause"),
    [
        only(Slime, "", "Without --use-dynamic-batch-size"),
        only(Slime, f"{DYNAMIC} --partial-rollout", "With --partial-rollout"),
        only(Slime, f"{DYNAMIC} {SLIME_ASYNC}", "With the fully asynchronous"),
        only(Miles, "", "Without --use-dynamic-batch-size"),
        only(Miles, f"{DYNAMIC} --train-backend fsdp", "With --train-backend fsdp"),
        only(Miles, f"{DYNAMIC} --use-dynamic-global-batch-size", "With --use-dynamic-global-batch-size"),
    ],
)
def test_a_set_up_that_counts_rows_gets_one_an_episode(start, models, flags, cause, caplog):
    shares = start(["fork 0 2", "fork fork 4"], flags).step()
    assert [len(share["tokens"]) for share in shares] == [3, 3]
    assert set(column(rows_of(shares), "rewards")) <= {0, -1, 1, 2}
    assert_sampled_from(models.old, rows_of(shares), and_not=models.new)
    assert caplog.text.count(cause) == 1


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        only(Slime, ""),
        only(Slime, SLIME_ASYNC),
        only(Miles, ""),
        only(Miles, MILES_OLDER),
        only(Miles, "--fully-async"),
    ],
)
def test_a_wrong_setting_ends_the_run(start, flags):
    with pytest.raises(BaseException, match="Leave out --rollout-stop-token-ids"):
        start(["1"], f"{DYNAMIC} {flags} --rollout-stop-token-ids 7").step()


@pytest.mark.parametrize(("kind", "flags"), [only(Miles, MILES_OLDER), only(Miles, "--fully-async")])
def test_other_loops_take_several_rows(start, models, flags):
    rows = rows_of(start(["fork 0 2"], f"{DYNAMIC} {flags}").step())
    assert column(rows, "rewards") == [0, 0, -1, 1] * 2
    assert_sampled_from(models.old, rows, and_not=models.new)


@pytest.mark.parametrize(("kind", "notes"), [only(Slime, ["A", "A"]), only(Slime, ["A", "B"])])
def test_the_datasets_of_evaluation_have_their_own_template_kwargs(start, models, tmp_path, notes):
    path = str(write_prompts(tmp_path / "held-out.jsonl", ["1"]))
    datasets = [
        {"name": name, "path": path, "apply_chat_template_kwargs": {"note": note}}
        for name, note in zip("ab", notes, strict=True)
    ]
    trainer = start(["1"])
    trainer.args.eval_datasets = trainer.module("utils.eval_config").build_eval_dataset_configs(
        trainer.args, datasets, {}
    )
    if notes == ["A", "B"]:
        with pytest.raises(ValueError, match="differ in apply_chat_template_kwargs"):
            trainer.evaluate()
    else:
        [sample] = trainer.evaluate()["b"]["samples"]
        assert Tokenizer.from_file(f"{models.old}/tokenizer.json").decode(sample.tokens[:1]) == "A"


def test_evaluation_and_training_get_the_template_kwargs(start, models, tmp_path):
    held_out = write_prompts(tmp_path / "held-out.jsonl", ["fork", "4"])
    kwargs = '--apply-chat-template-kwargs {"note":"Noted"}'
    trainer = start(["1"], f"{DYNAMIC} {kwargs} --eval-prompt-data held {held_out} --eval-top-p 0.9")
    result = trainer.evaluate()["held"]
    assert result["rewards"] == [1, 4]
    assert [sample.weight_versions for sample in result["samples"]] == [["0"], ["0"]]
    rows = [sample.tokens for sample in result["samples"]] + column(rows_of(trainer.step()), "tokens")
    decode = Tokenizer.from_file(f"{models.old}/tokenizer.json").decode
    assert {decode(list(map(int, ids)))[:5] for ids in rows} == {"Noted"}
