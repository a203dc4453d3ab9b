"""SkyRL's own trainer and model wrapper, on rows made by hand. Nothing here starts Ray."""

import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch

from client_sdk.export.skyrl_hook import SkyRLGenerator
from tests.export.rich_rows import ByHand, experts_of, with_experts
from tests.export.support import agent, episode, row
from tests.full.trainers.test_skyrl import RayPPOTrainer, concatenate_generator_outputs, config_of, generate
from tests.full.trainers.vision import saved_row

REPLAY = {"generator.inference_engine.enable_return_routed_experts": True}
SMALL = {
    "trainer.train_batch_size": 1,
    "trainer.policy_mini_batch_size": 1,
    "generator.n_samples_per_prompt": 2,
    "trainer.fully_async.enabled": True,
}


def trainer_of(model, client, settings, **options):
    config = config_of(SMALL | settings | {"trainer.policy.model.path": model})
    generator = SkyRLGenerator(
        client, agent, config, SimpleNamespace(server_urls=[], weight_version=0), **options
    )
    dispatch = SimpleNamespace(get_lcm_dp_size=lambda: 1)
    tokenizer = SimpleNamespace(pad_token_id=0)
    return SimpleNamespace(
        cfg=config, generator=generator, all_metrics={}, tokenizer=tokenizer, dispatch=dispatch
    )


def training_input(trainer, output):
    # A copy, since it writes rewards by token into what it is given.
    output, uids = RayPPOTrainer.postprocess_generator_output(trainer, dict(output), ["0", "0"])
    return RayPPOTrainer.convert_to_training_input(trainer, output, uids)


async def test_experts_lie_at_their_tokens_even_after_a_group_that_failed(vision_model):
    client = ByHand(episode(1.0, with_experts(row())), episode(0.0, with_experts(row([7], [8, 9]))))
    trainer = trainer_of(vision_model, client, REPLAY)
    output = await generate(trainer)
    assert client.options[0]["record"] == ["routed_experts"]
    experts = training_input(trainer, output)["rollout_expert_indices"]
    assert experts[0, :4].tolist() == experts_of([1, 2, 3, 4, 5]).tolist()
    assert experts[1, :, 0, 0].tolist() == [0, 0, 7, 8, 0]

    failed = episode(None, status="failed")
    failed.trajectories = []
    nothing = await generate(trainer_of(vision_model, ByHand(failed), REPLAY))
    joined = concatenate_generator_outputs([nothing, output])
    assert list(map(len, joined["rollout_expert_indices"])) == [0, 0, 4, 2]


async def test_the_model_gives_each_rows_logprobs_with_or_without_images(vision_model, monkeypatch):
    # It needs a GPU, and is used only to pack sequences.
    monkeypatch.setitem(sys.modules, "flash_attn.bert_padding", MagicMock())
    from skyrl.backends.skyrl_train.workers.model_wrapper import HFModelWrapper

    plain = saved_row(vision_model, "plain")
    client = ByHand(episode(1.0, saved_row(vision_model)), episode(0.0, plain))
    trainer = trainer_of(vision_model, client, {"generator.vision_language_generator": True})
    data = training_input(trainer, await generate(trainer))
    model = HFModelWrapper(vision_model, bf16=False, use_flash_attention_2=False)
    for one in data.chunk(1):
        images = {name: one[name] for name in ("pixel_values", "image_grid_thw")}
        with torch.inference_mode():
            found = model(one["sequences"], one["loss_mask"].shape[1], one["attention_mask"], **images)
        assert one["loss_mask"].any()
        assert ((found - one["rollout_logprobs"]) * one["loss_mask"].bool()).abs().max() < 1e-4


async def test_what_skyrl_is_not_set_to_take_is_refused(vision_model):
    with pytest.raises(ValueError, match="enable_return_routed_experts"):
        trainer_of(vision_model, ByHand(), {}, record=["routed_experts"])
    with pytest.raises(ValueError, match="vision_language_generator"):
        await generate(trainer_of(vision_model, ByHand(episode(1.0, saved_row(vision_model))), {}))
