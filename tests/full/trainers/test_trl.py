"""TRL's own trainer, on a tiny random model that the embedded engine serves."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
from accelerate import DeepSpeedPlugin, FullyShardedDataParallelPlugin
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer
from trl.trainer.async_grpo_trainer import _chain_to_sequences

from client_sdk import BatchFailed, RolloutError, SyncGatewayClient, TaskResult
from client_sdk.export import push_weights, to_trl_rollout
from client_sdk.export.trl_hook import TrlRollout, WeightSync, episode_reward
from examples.train_grpo.services import services
from examples.train_grpo.training import CheckedTrainer
from tests.export.sharing import assert_shares_nothing, nested_batch
from tests.export.support import AGENTS, agent, ask, debate, debate_batch, mixed_batch
from tools.support.processes import free_port

pytestmark = pytest.mark.filterwarnings("ignore:You are using 'rollout_func'")


@pytest.fixture(scope="module")
def urls(model):
    with services(model, threads=1) as urls:
        yield urls


@pytest.fixture
def make_trainer(model, urls, tmp_path):
    push_weights(urls[1], model, "first")

    def make(words, kind=GRPOTrainer, check_weights=True, agent=agent, options=None, **settings):
        """Each step has one group, whose episodes behave as `words` say."""

        async def runner(*, session, raw_prompt, sample_index):
            return await agent(session=session, raw_prompt=raw_prompt, repeat_index=sample_index)

        size = len(words.split())
        defaults = {"max_steps": 1, "use_cpu": True, "bf16": False, "report_to": "none", "logging_steps": 1}
        config = GRPOConfig(
            str(tmp_path),
            per_device_train_batch_size=size,
            num_generations=size,
            scale_rewards="none",
            learning_rate=0.01,
            **defaults | settings,
        )
        return kind(
            model=model,
            args=config,
            train_dataset=Dataset.from_list([{"prompt": words}] * 4),
            rollout_func=TrlRollout(
                gateway, runner, check_weights=check_weights, sampling={"max_tokens": 4}, **options or {}
            ),
            reward_funcs=episode_reward,
        )

    with SyncGatewayClient(urls[0]) as gateway:
        yield make


def test_an_episode_counts_once_and_a_failure_not_at_all(make_trainer):
    trainer = make_trainer("fork 0 0.5 fail none")
    trainer.train()
    assert list(trainer._logs["advantages"]) == [0.5, -0.5, 0, 0, 0]
    logs = trainer.state.log_history[0]
    assert (logs["reward"], logs["episodes/metrics/acc"]) == (0.5, 0.5)
    assert logs["episodes/unscored"] == pytest.approx(0.4)


def test_the_main_agent_gets_its_own_reward(make_trainer):
    options = {"agents": AGENTS, "select": "all", "advantage": "mean"}
    trainer = make_trainer("1,10 0,14 fail", agent=debate, options=options)
    trainer.train()
    assert list(trainer._logs["advantages"]) == [0.5, -0.5, 0]


def test_answers_of_two_agents_with_their_own_rewards_are_refused(make_trainer):
    async def either(*, session, raw_prompt, repeat_index):
        name = raw_prompt.split()[repeat_index]
        await ask(session, [{"role": "user", "content": "Hi"}], model=name)
        return TaskResult(agent_rewards={name: repeat_index})

    with pytest.raises(ValueError, match="final_turn"):
        make_trainer("solver critic", agent=either, options={"agents": AGENTS}).train()


@pytest.mark.parametrize(("words", "advantages"), [("fail 1", [-1, 1]), ("fail fail", [0, 0])])
def test_failures_that_an_option_scores_are_trained(make_trainer, words, advantages):
    trainer = make_trainer(words, options={"error_reward": -1})
    trainer.train()
    assert list(trainer._logs["advantages"]) == advantages


def test_an_advantage_that_trl_is_not_set_to_is_refused(make_trainer):
    with pytest.raises(ValueError, match='scale_rewards="group"'):
        make_trainer("1 0", options={"advantage": "grpo"}).train()


def test_the_async_trainer_cannot_take_two_rewards_for_an_episode():
    with pytest.raises(ValueError, match='select="main"'):
        to_trl_rollout(debate_batch().episodes[0])
    with pytest.raises(TypeError, match="one Episode, not a Batch"):
        to_trl_rollout(debate_batch())


def test_each_step_is_sampled_from_its_own_weights_at_the_trainers_temperature(make_trainer, urls, tmp_path):
    trainer = make_trainer("1 0", CheckedTrainer, max_steps=3, temperature=0.7)
    trainer.add_callback(WeightSync(trainer, urls[1]))
    trainer.train()
    assert [step["gap"] < 1e-4 for step in trainer.steps] == [True] * 3
    assert [folder.name for folder in (tmp_path / "weights").iterdir()] == ["step-3"]


def test_a_resumed_run_samples_from_its_checkpoint(make_trainer, urls):
    make_trainer("1 0", save_steps=1).train()
    trainer = make_trainer("1 0", CheckedTrainer, max_steps=2)
    trainer.add_callback(WeightSync(trainer, urls[1]))
    trainer.train(resume_from_checkpoint=True)
    assert [(step["step"], step["gap"] < 1e-4) for step in trainer.steps] == [(2, True)]


def test_a_group_may_span_processes_and_one_may_hold_only_failures(model, urls, tmp_path):
    command = [sys.executable, "-m", "tests.full.trainers.trl_rank", model, *urls, str(tmp_path)]
    world = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    world |= {"LOCAL_WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    ranks = [subprocess.Popen(command, env=world | {"RANK": rank, "LOCAL_RANK": rank}) for rank in "01"]
    try:
        assert [rank.wait(timeout=900) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    logs = json.loads((tmp_path / "0.json").read_text())
    assert [(step["reward"], step["episodes/unscored"]) for step in logs] == [(0.5, 0), (1, 0.5)]


def sharding(make_trainer, **plugin):
    """Neither library trains on a CPU, so only their settings are real."""
    trainer = make_trainer("1 0")
    trainer.accelerator = SimpleNamespace(state=SimpleNamespace(**plugin))
    trainer.is_fsdp_enabled, trainer.is_deepspeed_enabled = (
        "fsdp_plugin" in plugin,
        "deepspeed_plugin" in plugin,
    )
    return trainer


def test_fsdp_must_save_whole_weights(make_trainer, urls):
    plugin = FullyShardedDataParallelPlugin(fsdp_version=2)
    trainer = sharding(make_trainer, fsdp_plugin=plugin)
    with pytest.raises(ValueError, match=r"fsdp_state_dict_type.*FULL_STATE_DICT"):
        WeightSync(trainer, urls[1])
    plugin.set_state_dict_type("FULL_STATE_DICT")
    WeightSync(trainer, urls[1])


def test_zero_3_must_save_whole_weights(make_trainer, urls):
    def zero_3(gathers):
        plugin = DeepSpeedPlugin(zero_stage=3, zero3_init_flag=False, zero3_save_16bit_model=gathers)
        return sharding(make_trainer, deepspeed_plugin=plugin)

    WeightSync(zero_3(True), urls[1])
    with pytest.raises(ValueError, match="stage3_gather_16bit_weights_on_model_save"):
        WeightSync(zero_3(False), urls[1])


def test_workers_are_sent_to_the_folder_as_they_see_it(make_trainer, urls, tmp_path):
    trainer = make_trainer("1 0")
    trainer.add_callback(WeightSync(trainer, urls[1], worker_folder=tmp_path / "mount"))
    with pytest.raises(RolloutError, match="mount/step-0"):
        trainer.train()


def test_forgetting_to_push_weights_is_an_error(make_trainer):
    with pytest.raises(RolloutError, match=r"at step 1, but the engine sampled from the weights 'first'"):
        make_trainer("1 0", max_steps=2).train()


def test_the_examples_logprob_check_catches_stale_weights(make_trainer):
    with pytest.raises(SystemExit, match="logprob differs"):
        make_trainer("1 0", CheckedTrainer, check_weights=False, max_steps=2).train()


def test_a_cut_distribution_is_refused(make_trainer):
    with pytest.raises(ValueError, match=r"top_p=0\.9"):
        make_trainer("1 0", top_p=0.9).train()


def test_a_dataset_with_images_is_refused(make_trainer):
    trainer = make_trainer("1 0")
    trainer.train_dataset = trainer.train_dataset.map(lambda _: {"image": None})
    with pytest.raises(ValueError, match="the column 'image'"):
        trainer.rollout_func(["1 0"], trainer)


def test_a_step_in_which_all_fail_raises(make_trainer):
    with pytest.raises(BatchFailed, match="Boom"):
        make_trainer("fail fail").train()


def test_the_async_trainer_builds_every_row():
    forked, _, failed = map(to_trl_rollout, mixed_batch().episodes)
    rows, _ = _chain_to_sequences(forked)
    assert [(row.input_ids, row.completion_mask) for row in rows] == [
        ([7, 8, 9], [0, 1, 1]),
        ([1, 2, 3, 4, 5, 6], [0, 0, 1, 0, 0, 1]),
    ]
    assert rows[0].old_log_probs == [0, -8 / 64, -9 / 64]
    assert (forked.reward, failed.reward, failed.turns) == (1, None, [])


def test_a_change_to_one_part_of_a_rollout_changes_nothing_else():
    episode = nested_batch().episodes[0]
    assert_shares_nothing(to_trl_rollout(episode), episode)
