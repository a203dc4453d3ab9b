import typing
from types import SimpleNamespace

import pytest
import torch
import typing_extensions

from client_sdk.export import to_skyrl
from tests.export.support import debate_batch, mixed_batch

with pytest.MonkeyPatch.context() as patch:
    # On Python 3.11, pydantic refuses the standard TypedDict, which SkyRL uses.
    patch.setattr(typing, "TypedDict", typing_extensions.TypedDict)
    from skyrl.backends.skyrl_train.training_batch import TrainingInputBatch
    from skyrl.train.config import SkyRLTrainConfig
    from skyrl.train.dataset.preprocess import compute_prompt_boundaries, compute_prompt_mini_batch_boundaries
    from skyrl.train.generators.base import GeneratorOutput, TrajectoryID
    from skyrl.train.generators.utils import concatenate_generator_outputs, get_metrics_from_generator_output
    from skyrl.train.trainer import RayPPOTrainer
    from skyrl.train.utils.trainer_utils import validate_generator_output


@pytest.mark.parametrize("step_wise", [False, True])
@pytest.mark.parametrize("names", [None, [TrajectoryID("task", repeat) for repeat in range(3)]])
def test_skyrl_accepts_the_output(step_wise, names):
    output = to_skyrl(mixed_batch(), trajectory_ids=names, step_wise=step_wise)
    validate_generator_output(3, output, step_wise=step_wise)
    assert output.keys() <= GeneratorOutput.__annotations__.keys()
    assert len(output["response_ids"]) == 3 + step_wise


def advantages_of(output):
    """Of each row's first token, by the methods of SkyRL's trainer."""
    config = SkyRLTrainConfig()
    config.generator.step_wise_trajectories = output["is_last_step"] is not None
    config.trainer.algorithm.grpo_norm_by_std = False
    trainer = SimpleNamespace(cfg=config, all_metrics={})
    uids = [name.instance_id for name in output["trajectory_ids"]]
    output, uids = RayPPOTrainer.postprocess_generator_output(trainer, output, uids)
    rewards, mask = (
        torch.nn.utils.rnn.pad_sequence([torch.tensor(row).float() for row in output[name]], batch_first=True)
        for name in ("rewards", "loss_masks")
    )
    data = TrainingInputBatch({"rewards": rewards, "response_mask": mask, "values": None})
    data.metadata = {"uids": uids, "is_last_step": output["is_last_step"], "avg_response_length": 1}
    return RayPPOTrainer.compute_advantages_and_returns(trainer, data)["advantages"][:, 0].tolist()


def test_each_agent_is_an_instance_with_its_own_baseline():
    output = to_skyrl(debate_batch(), step_wise=True)
    validate_generator_output(3, output, step_wise=True)
    assert [ids[0] for ids in output["response_ids"]] == [22, 22, 11, 11, 0]
    assert advantages_of(output) == [-2, 2, 0.5, -0.5, 0]


def test_skyrls_trainer_has_no_room_for_an_instance_for_each_agent():
    uids = [name.instance_id for name in to_skyrl(debate_batch(), step_wise=True)["trajectory_ids"]]
    assert len(compute_prompt_boundaries(uids)) == 2
    with pytest.raises(AssertionError):
        compute_prompt_mini_batch_boundaries(uids, 1, 1, is_stepwise=True, n_samples_per_prompt=3)


@pytest.mark.parametrize(("step_wise", "expected"), [(False, [0.5, -0.5, 0]), (True, [0.5, 0.5, -0.5, 0])])
def test_turn_rewards_come_as_lists_and_keep_the_advantages(step_wise, expected):
    batch = mixed_batch()
    batch.episodes[0].main.turns[0].reward = 0.25
    output = to_skyrl(batch, step_wise=step_wise)
    validate_generator_output(3, output, step_wise=step_wise)
    assert [len(rewards) for rewards in output["rewards"]] == [len(ids) for ids in output["response_ids"]]
    assert advantages_of(output) == expected


def test_a_failure_does_not_move_skyrls_mean_reward():
    output = concatenate_generator_outputs([to_skyrl(mixed_batch()), to_skyrl(mixed_batch())])
    assert get_metrics_from_generator_output(output, list("aaabbb"))["avg_score"] == 0.5
