"""Plugs a runner into TRL's `GRPOTrainer`. This module needs TRL's environment."""

import logging
import shutil
from collections.abc import Callable, Sequence
from os import PathLike
from pathlib import Path, PurePosixPath
from typing import Any, Unpack

from client_sdk.batch import Batch
from client_sdk.blocking import SyncGatewayClient
from client_sdk.client import DEFAULT_CONCURRENCY
from client_sdk.earnings import agent_rewards
from client_sdk.errors import BatchFailed, GatewayRefusal, RolloutError
from client_sdk.export.baselines import SAME_MAIN_AGENT, require_one_baseline
from client_sdk.export.hooks import HookOptions, require_neutral_sampling
from client_sdk.export.keeper import RESTART_SECONDS, WeightKeeper
from client_sdk.export.libraries import importing
from client_sdk.export.trl import to_trl
from client_sdk.export.trl_models import has_adapter, require_pushable
from client_sdk.runners.base import Runners, Sample
from client_sdk.running.options import EpisodeOptions

with importing("trl", "The hook for TRL"):
    from accelerate.utils import gather_object  # type: ignore[import-untyped]
    from transformers import TrainerCallback

__all__ = ["TrlRollout", "WeightSync", "episode_reward"]

ADAPTER = "trl-policy"
ADVANTAGES = {"none": "mean", "group": "grpo"}
SETTINGS = {name: f'Set scale_rewards="{scale}"' for scale, name in ADVANTAGES.items()}

logger = logging.getLogger(__name__)


class TrlRollout:
    """A `rollout_func`. TRL gives it no column but the prompt, so `to_sample` makes the runner's sample.

    Episodes are sampled only from the weights that a `WeightSync` last pushed, or later ones.
    `check_weights` refuses rows from any weights but the current step's, as `WeightSync` labels them.
    """

    def __init__(
        self,
        gateway: SyncGatewayClient,
        runner: Runners,
        *,
        to_sample: Callable[[Any], Sample] = lambda prompt: {"raw_prompt": prompt},
        concurrency: int = DEFAULT_CONCURRENCY,
        check_weights: bool = True,
        **options: Unpack[EpisodeOptions],
    ) -> None:
        if not isinstance(gateway, SyncGatewayClient):
            raise TypeError(f"The first argument must be a SyncGatewayClient, not {gateway!r:.80}")
        self._gateway = gateway
        self._runner = runner
        self._to_sample = to_sample
        self._concurrency = concurrency
        self._check_weights = check_weights
        self._options = HookOptions(runner, options)
        self._options.require_record((), {})
        self._gateway_is_old = False

    def __call__(self, prompts: list[Any], trainer: Any) -> dict[str, list[Any]]:
        config = trainer.args
        require_neutral_sampling(vars(config))
        _require_no_images(trainer)
        self._options.require_advantage(ADVANTAGES.get(config.scale_rewards), SETTINGS)
        adapter = self._adapter_for(trainer)
        self._options.require_adapter(adapter)
        options = self._options.joined(
            {"temperature": config.temperature}, template_kwargs=config.chat_template_kwargs, adapter=adapter
        )
        pushed = sync._version if (sync := _weight_sync_of(trainer)) else None
        # The prompts come already repeated `num_generations` times, so each gets one episode.
        batch = self._run_expecting(pushed, [self._to_sample(prompt) for prompt in prompts], options)
        if self._check_weights and (pushed or trainer.state.global_step > 0):
            _require_version(batch, str(trainer.state.global_step))
        _require_one_main_agent(prompts, batch)
        return to_trl(batch)

    def _adapter_for(self, trainer: Any) -> str | None:
        if not has_adapter(trainer.model):
            return None
        if _weight_sync_of(trainer):
            return ADAPTER
        if trainer.args.use_vllm:
            # TRL merges the adapter into the weights that it sends.
            return None
        if "adapter" not in self._options.options:
            raise ValueError(
                "The trainer has a PEFT adapter, which the workers lack. Call "
                "trainer.add_callback(WeightSync(trainer, urls)). If you push it yourself, give TrlRollout "
                "adapter=NAME, or adapter=None if you push merged weights."
            )
        return self._options.options["adapter"]

    def _run_expecting(self, version: str | None, samples: list[Sample], options: EpisodeOptions) -> Batch:
        if version is not None and not self._gateway_is_old:
            try:
                return self._run(samples, options | {"weight_version": version})
            except GatewayRefusal as refusal:
                if "unknown field `weight_version`" not in str(refusal):
                    raise
            self._gateway_is_old = True
            logger.warning("The gateway cannot keep episodes from a restarted engine's weights. Upgrade it.")
        return self._run(samples, options)

    def _run(self, samples: list[Sample], options: EpisodeOptions) -> Batch:
        """A process may hold only a few episodes of the batch, so it has failed only if all have."""
        try:
            batch = self._gateway.run_batch(samples, self._runner, concurrency=self._concurrency, **options)
        except BatchFailed as failure:
            if all(gather_object([True])) or failure.batch is None:
                raise
            return failure.batch
        gather_object([False])
        return batch


def episode_reward(
    *,
    episode_reward: list[float | None],
    episode_metrics: list[dict[str, float]],
    left_out_tokens: list[int],
    log_metric: Callable[[str, float], None],
    **_: Any,
) -> list[float | None]:
    """The reward function that hands TRL each episode's reward, and logs its metrics."""
    for reward, metrics, left_out in zip(episode_reward, episode_metrics, left_out_tokens, strict=True):
        log_metric("episodes/unscored", float(reward is None))
        log_metric("episodes/left_out_tokens", left_out)
        for name, value in metrics.items():
            log_metric(f"episodes/metrics/{name}", value)
    return episode_reward


class WeightSync(TrainerCallback):
    """Gives the SGLang workers the trainer's weights when training begins, and after each step.

    It saves them in `folder` (default: `weights` in the trainer's `output_dir`), which the workers see as
    `worker_folder` (default: the same path). Of a PEFT model it pushes the adapter, as "trl-policy".
    Until training ends, a worker that restarts gets them again. The other options are `WeightKeeper`'s.
    """

    def __init__(
        self,
        trainer: Any,
        engines: str | Sequence[str],
        *,
        admin_key: str | None = None,
        api_key: str | None = None,
        restart_seconds: float = RESTART_SECONDS,
        folder: str | PathLike[str] | None = None,
        worker_folder: str | PathLike[str] | None = None,
    ) -> None:
        require_pushable(trainer)
        self._trainer = trainer
        self._keeper = WeightKeeper(
            engines, admin_key=admin_key, api_key=api_key, restart_seconds=restart_seconds
        )
        self._folder = Path(folder or Path(trainer.args.output_dir, "weights"))
        self._worker_folder = PurePosixPath(worker_folder or self._folder.absolute())
        self._loaded: Path | None = None
        self._version: str | None = None

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        # After a train() that raised, it still keeps a folder that this one may write anew.
        self._keeper.close()
        # The trainer may have resumed from a checkpoint, or the workers may have served another run.
        self._push()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self._push()

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        self._keeper.close()

    def _push(self) -> None:
        trainer = self._trainer
        version = str(trainer.state.global_step)
        # A new folder each time, since a worker may still have the last one's files mapped.
        folder = self._folder / f"step-{version}"
        if trainer.accelerator.is_main_process and folder.exists():
            # What an earlier run left there would be loaded too.
            shutil.rmtree(folder)
        # Without the flag, `push_to_hub=True` would upload every step.
        trainer.save_model(str(folder), _internal_call=True)
        if trainer.accelerator.is_main_process:
            self._keeper.push(
                folder,
                version,
                worker_folder=self._worker_folder / folder.name,
                adapter=ADAPTER if has_adapter(trainer.model) else None,
            )
            if self._loaded and self._loaded != folder:
                shutil.rmtree(self._loaded)
            self._loaded = folder
        trainer.accelerator.wait_for_everyone()
        self._version = version


def _weight_sync_of(trainer: Any) -> WeightSync | None:
    callbacks = trainer.callback_handler.callbacks
    return next((callback for callback in callbacks if isinstance(callback, WeightSync)), None)


def _require_no_images(trainer: Any) -> None:
    if columns := {"image", "images"} & set(getattr(trainer.train_dataset, "column_names", None) or ()):
        raise ValueError(
            f"The dataset has the column {min(columns)!r}. TRL would lay those images over the prompt as it "
            "renders it itself, and takes none from a rollout. Train on to_arrays, or with another trainer."
        )


def _require_one_main_agent(prompts: list[Any], batch: Batch) -> None:
    """A group is the repeats of one prompt, and may span processes."""
    mains = gather_object(
        [
            (str(prompt), episode.main.agent, list(agent_rewards(episode)))
            for prompt, episode in zip(prompts, batch.episodes, strict=True)
            if episode.scored and episode.main
        ]
    )
    own = {(prompt, agent) for prompt, _, agents in mains for agent in agents}
    entries = [(prompt, agent if (prompt, agent) in own else None) for prompt, agent, _ in mains]
    require_one_baseline(entries, "TRL", SAME_MAIN_AGENT)


def _require_version(batch: Batch, expected: str) -> None:
    versions = {version for episode in batch.episodes for version in episode.weight_versions}
    if stale := versions - {expected}:
        raise RolloutError(
            f"The trainer is at step {expected}, but the engine sampled from the weights {min(stale)!r}. "
            "Call trainer.add_callback(WeightSync(trainer, urls)) with every worker's URL, or pass "
            "check_weights=False if you update them in another way."
        )
