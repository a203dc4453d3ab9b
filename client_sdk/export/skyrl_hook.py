"""Plugs a runner into SkyRL, as its generator."""

import asyncio
from collections.abc import Mapping
from operator import attrgetter
from typing import Any, Unpack

from client_sdk.batch import Batch
from client_sdk.client import DEFAULT_CONCURRENCY, GatewayClient
from client_sdk.errors import BatchFailed
from client_sdk.export.hooks import NEUTRAL, AsyncHook, require_neutral_sampling
from client_sdk.export.libraries import importing
from client_sdk.export.skyrl import EXPERTS_KEY, to_skyrl
from client_sdk.records import Recordable
from client_sdk.runners.base import Runners, Sample
from client_sdk.running.options import EpisodeOptions

__all__ = ["SkyRLGenerator"]

ADAPTER = "skyrl-lora"
SETTINGS = {
    "mean": "Set trainer.algorithm.advantage_estimator=grpo and trainer.algorithm.grpo_norm_by_std=false",
    "grpo": "Set trainer.algorithm.advantage_estimator=grpo and trainer.algorithm.grpo_norm_by_std=true",
    "rloo": "Set trainer.algorithm.advantage_estimator=rloo",
}
UNSUPPORTED = {
    "generator.chat_template.name_or_path": "the gateway takes its template from --chat-template",
    "generator.inference_engine.enable_pd": "the gateway sends each request to one worker",
}
REPLAY_SETTINGS = {"routed_experts": "Set generator.inference_engine.enable_return_routed_experts"}
PINNED = {*NEUTRAL, "max_tokens", "stop"}
# SkyRL always sends these. They shape the text that its own generator reads, or forbid an empty reply.
PASSED_OVER = {"include_stop_str_in_output", "logprobs", "min_tokens", "skip_special_tokens"}
MAX_FAILED_GROUPS = 16


class SkyRLGenerator(AsyncHook):
    """Return one from `get_generator`, which has SkyRL's `config` and its client of the `engines`."""

    def __init__(
        self,
        gateway: GatewayClient,
        runner: Runners,
        config: Any,
        engines: Any,
        *,
        concurrency: int = DEFAULT_CONCURRENCY,
        token_rewards: bool = False,
        **options: Unpack[EpisodeOptions],
    ) -> None:
        super().__init__(gateway, runner, **options)
        _require_supported(config)
        _require_logprobs_as_scored(config)
        self._adapter = _adapter_of(config)
        self._options.require_adapter(self._adapter)
        self._options.require_advantage(_advantage_of(config.trainer.algorithm), SETTINGS)
        replays = config.generator.inference_engine.enable_return_routed_experts
        self._record: list[Recordable] = ["routed_experts"] if replays else []
        self._options.require_record(self._record, REPLAY_SETTINGS)
        self._processor = _processor_of(config)
        self._config = config
        self._client = engines
        self._concurrency = concurrency
        self._token_rewards = token_rewards
        self._failed_groups = 0

    async def generate(self, input_batch: Mapping[str, Any]) -> dict[str, Any]:
        options = self._options_for(input_batch)
        await self._workers.use(self._client.server_urls)
        prompts = input_batch["prompts"]
        extras = input_batch["env_extras"] or [{}] * len(prompts)
        # The prompts come already repeated, so each gets one episode.
        batch = await self._run([_sample(*pair) for pair in zip(prompts, extras, strict=True)], options)
        if not self._processor and any(row.images for one in batch.episodes for row in one.trajectories):
            raise ValueError("The agent sent images. Set generator.vision_language_generator=true.")
        output = await asyncio.to_thread(
            to_skyrl,
            batch,
            trajectory_ids=input_batch["trajectory_ids"],
            step_wise=self._config.generator.step_wise_trajectories,
            token_rewards=self._token_rewards,
            processor=self._processor,
        )
        if options["record"]:
            # Even if no episode has a row: of the outputs that SkyRL joins, it keeps the first one's keys.
            output.setdefault(EXPERTS_KEY, [[] for _ in output["response_ids"]])
        return output

    def _options_for(self, input_batch: Mapping[str, Any]) -> EpisodeOptions:
        sampling = input_batch["sampling_params"]
        if unknown := sampling.keys() - PINNED - PASSED_OVER:
            raise ValueError(f"A session cannot pin {min(unknown)}. Take it out of SkyRL's sampling_params.")
        is_training = input_batch["batch_metadata"].training_phase == "train"
        if is_training:
            require_neutral_sampling(sampling)
        return self._options.joined(
            {name: sampling.get(name) for name in PINNED},
            template_kwargs=self._config.generator.chat_template_kwargs,
            adapter=self._adapter,
            record=self._record if is_training else None,
            cache_salt=self._cache_salt(),
        )

    def _cache_salt(self) -> str | None:
        """vLLM keys its prefix cache by an adapter's name, under which SkyRL loads each new version."""
        if self._adapter or self._config.generator.use_cache_salt:
            return f"skyrl@{self._client.weight_version}"
        return None

    async def _run(self, samples: list[Sample], options: EpisodeOptions) -> Batch:
        """The asynchronous trainer asks for one group at a time, and one broken task must not end its run."""
        try:
            batch = await self._gateway.run_batch(
                samples, self._runner, concurrency=self._concurrency, **options
            )
        except BatchFailed as failure:
            self._failed_groups += 1
            may_go_on = self._config.trainer.fully_async.enabled and self._failed_groups < MAX_FAILED_GROUPS
            if not may_go_on or failure.batch is None:
                raise
            return failure.batch
        self._failed_groups = 0
        return batch


def _sample(prompt: Any, extras: Mapping[str, Any]) -> Sample:
    sample = {**extras, "raw_prompt": prompt}
    if isinstance(spec := extras.get("reward_spec"), Mapping):
        sample.setdefault("ground_truth", spec.get("ground_truth"))
    return sample


def _adapter_of(config: Any) -> str | None:
    trainer = config.trainer
    is_merged = trainer.strategy == "megatron" and trainer.policy.megatron_config.lora_config.merge_lora
    return ADAPTER if trainer.policy.model.lora.rank > 0 and not is_merged else None


def _processor_of(config: Any) -> Any:
    if not config.generator.vision_language_generator:
        return None
    with importing("transformers", "SkyRLGenerator"):
        from transformers import AutoProcessor

    return AutoProcessor.from_pretrained(config.trainer.policy.model.path)  # type: ignore[no-untyped-call]


def _advantage_of(algorithm: Any) -> str:
    if algorithm.advantage_estimator != "grpo":
        return str(algorithm.advantage_estimator)
    return "grpo" if algorithm.grpo_norm_by_std else "mean"


def _require_supported(config: Any) -> None:
    for setting, reason in UNSUPPORTED.items():
        if attrgetter(setting)(config):
            raise ValueError(f"Leave {setting} unset: {reason}.")


def _require_logprobs_as_scored(config: Any) -> None:
    sampled, scored = config.generator.sampling_params.temperature, config.trainer.algorithm.temperature
    if sampled != scored:
        raise ValueError(
            f"SkyRL samples at temperature {sampled}, but scores at trainer.algorithm.temperature={scored}. "
            "Leave the latter unset."
        )
    engine = config.generator.inference_engine
    mode = engine.engine_init_kwargs.get("logprobs_mode")
    if sampled != 1 and engine.run_engines_locally and mode != "processed_logprobs":
        raise ValueError(
            f"vLLM's logprobs leave out the temperature of {sampled}, unless you set "
            "generator.inference_engine.engine_init_kwargs.logprobs_mode=processed_logprobs."
        )
