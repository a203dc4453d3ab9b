import typing
from types import SimpleNamespace

import pytest
import torch
import typing_extensions
from transformers import AutoTokenizer

from client_sdk import BatchFailed, GatewayClient
from client_sdk.export import to_skyrl
from client_sdk.export.skyrl_hook import SkyRLGenerator
from tests.export.support import agent, debate_batch, mixed_batch
from tests.full.trainers.models import adapted_model, assert_sampled_from, random_model

with pytest.MonkeyPatch.context() as patch:
    # On Python 3.11, pydantic refuses the standard TypedDict, which SkyRL uses.
    patch.setattr(typing, "TypedDict", typing_extensions.TypedDict)
    from skyrl.backends.skyrl_train.inference_servers.engine_utils import get_sampling_params_for_backend
    from skyrl.backends.skyrl_train.inference_servers.remote_inference_client import RemoteInferenceClient
    from skyrl.backends.skyrl_train.inference_servers.utils import resolve_policy_model_name
    from skyrl.backends.skyrl_train.training_batch import TrainingInputBatch
    from skyrl.train.config import SkyRLTrainConfig
    from skyrl.train.dataset.preprocess import compute_prompt_boundaries, compute_prompt_mini_batch_boundaries
    from skyrl.train.evaluate import evaluate
    from skyrl.train.generators.base import GeneratorOutput, TrajectoryID
    from skyrl.train.generators.utils import (
        concatenate_generator_outputs,
        get_metrics_from_generator_output,
        prepare_generator_input,
    )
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


WARM = {
    "generator.sampling_params.temperature": 0.7,
    "generator.inference_engine.engine_init_kwargs.logprobs_mode": "processed_logprobs",
}
LORA = {"trainer.policy.model.lora.rank": 4}


async def play(*, session, raw_prompt, sample_index):
    """Asks for other sampling than SkyRL's, and for no cap."""
    return await agent(session=session, raw_prompt=raw_prompt[0]["content"], repeat_index=sample_index)


def tasks(words):
    extras = {"data_source": "words", "reward_spec": {"ground_truth": 0.25}}
    return [
        {"prompt": [{"role": "user", "content": words}], "env_class": None, "env_extras": extras, "uid": "0"}
    ]


def config_of(settings):
    settings = {"generator.sampling_params.max_generate_length": 4} | settings
    return SkyRLTrainConfig.from_cli_overrides([f"{name}={value}" for name, value in settings.items()])


@pytest.fixture
async def make_trainer(sglang_gateway, sglang_url, push):
    """SkyRL's engines are vLLM. The generator takes only their addresses, so SGLang can stand there."""

    def make(settings, **options):
        config = config_of(settings)
        engines = RemoteInferenceClient(sglang_url, [sglang_url], data_parallel_size=1)
        generator = SkyRLGenerator(gateway, play, config, engines, **options)
        return SimpleNamespace(cfg=config, generator=generator, engines=engines, all_metrics={})

    async with GatewayClient(sglang_gateway) as gateway:
        yield make


async def generate(trainer, words="1 0"):
    """As SkyRL's training loop does."""
    sampling = get_sampling_params_for_backend("vllm", trainer.cfg.generator.sampling_params)
    inputs, _ = prepare_generator_input(tasks(words), 2, sampling, "none", "train", 1)
    return await RayPPOTrainer.generate(trainer, inputs)


def rows_of(output):
    names = ("prompt_token_ids", "response_ids", "loss_masks", "rollout_logprobs")
    columns = zip(*(output[name] for name in names), strict=True)
    return [(prompt + response, mask, logprobs) for prompt, response, mask, logprobs in columns]


async def test_rows_come_from_the_pushed_weights_with_skyrls_temperature_and_cap(make_trainer, push):
    trainer, old, new = make_trainer(WARM), random_model(0), random_model(1)
    assert_sampled_from(old, rows_of(await generate(trainer)), temperature=0.7, and_not=[new])
    push(new, "1")
    output = await generate(trainer)
    assert_sampled_from(new, rows_of(output), temperature=0.7, and_not=[old])
    assert max(map(sum, output["loss_masks"])) == 2 * 4
    assert advantages_of(output) == [0.5, -0.5]


async def test_rows_come_from_the_adapter_that_was_pushed(make_trainer, push):
    trainer, base, old, new = make_trainer(WARM | LORA), random_model(0), adapted_model(1), adapted_model(2)
    for version, (network, other) in enumerate([(old, new), (new, old)]):
        push(network, str(version), adapter=resolve_policy_model_name(trainer.cfg))
        assert_sampled_from(network, rows_of(await generate(trainer)), temperature=0.7, and_not=[base, other])
    merging = make_trainer(LORA | {"trainer.strategy": "megatron"})
    assert_sampled_from(base, rows_of(await generate(merging)), temperature=1, and_not=[old, new])


async def test_sessions_get_skyrls_template_kwargs_and_a_salt_for_each_version(make_trainer, monkeypatch):
    trainer = make_trainer({"generator.chat_template_kwargs.enable_thinking": False})
    asked, run_batch = [], GatewayClient.run_batch

    def noting(*arguments, **options):
        asked.append((options["template_kwargs"], options["cache_salt"]))
        return run_batch(*arguments, **options)

    monkeypatch.setattr(GatewayClient, "run_batch", noting)
    await generate(trainer)
    trainer.engines.increment_weight_version()
    await generate(trainer)
    assert asked == [({"enable_thinking": False}, f"skyrl@{version}") for version in (0, 1)]


async def test_evaluation_is_greedy_and_a_scorer_gets_the_ground_truth(make_trainer, model):
    answers = []

    def scorer(*, solution_str, ground_truth, **_):
        answers.append(solution_str)
        return ground_truth

    settings = {"generator.eval_n_samples_per_prompt": 3, "trainer.dump_eval_results": False}
    trainer = make_trainer(WARM | settings, scorer=scorer)
    metrics = await evaluate(
        [tasks("1")], trainer.generator, trainer.cfg, 1, AutoTokenizer.from_pretrained(model)
    )
    assert metrics["eval/all/avg_score"] == 0.25
    assert answers == answers[:1] * 3


async def test_only_the_asynchronous_trainer_outlasts_a_failed_group_and_not_for_ever(make_trainer):
    with pytest.raises(BatchFailed, match="Boom"):
        await generate(make_trainer({}), "fail")
    trainer = make_trainer({"trainer.fully_async.enabled": True}, sampling={"max_tokens": 1})
    for _ in range(15):
        assert (await generate(trainer, "fail"))["loss_masks"] == [[0], [0]]
    with pytest.raises(BatchFailed, match="Boom"):
        await generate(trainer, "fail")


@pytest.mark.parametrize(
    ("settings", "options", "named"),
    [
        ({"generator.sampling_params.temperature": 0.7}, {}, "logprobs_mode=processed_logprobs"),
        ({"trainer.algorithm.temperature": 0.7}, {}, "trainer.algorithm.temperature"),
        ({"generator.chat_template.name_or_path": "qwen3_with_thinking"}, {}, "--chat-template"),
        ({"generator.sampling_params.top_p": 0.9}, {}, "top_p"),
        ({"generator.sampling_params.additional_kwargs.ignore_eos": True}, {}, "ignore_eos"),
        (LORA, {"adapter": "mine"}, "skyrl-lora"),
        ({}, {"advantage": "mean"}, "grpo_norm_by_std=false"),
    ],
)
async def test_settings_that_the_generator_cannot_serve_are_refused(make_trainer, settings, options, named):
    with pytest.raises(ValueError, match=named):
        await generate(make_trainer(settings, **options))
