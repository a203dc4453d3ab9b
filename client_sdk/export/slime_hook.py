"""Plugs a runner into slime or miles: a generate function, reward post-processing and a group filter."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Mapping
from copy import deepcopy
from statistics import mean, stdev
from typing import Any

from client_sdk.episode import Episode, failed_unscored
from client_sdk.export.hooks import NEUTRAL, AsyncHook, require_neutral_sampling
from client_sdk.export.rows import Limits, training_rows
from client_sdk.export.slime import METADATA_KEY, sample_fields
from client_sdk.formats.values import printable

__all__ = ["MilesGenerate", "SlimeGenerate", "keep_group", "post_process_rewards"]

POLL_SECONDS = 0.25
SCALED_ESTIMATORS = ("grpo", "gspo", "cispo")
CENTERED_ESTIMATORS = (*SCALED_ESTIMATORS, "reinforce_plus_plus_baseline")
SETTINGS = {
    "mean": "Set --advantage-estimator grpo and --disable-grpo-std-normalization",
    "grpo": "Set --advantage-estimator grpo, with no --disable-*-normalization",
}
REFUSED_FLAGS = {
    "apply_chat_template": "the agent needs the plain prompt, and the gateway applies the template",
    "group_rm": "it would replace the episodes' rewards",
    "reward_key": "an episode's reward is a number",
    "use_rollout_routing_replay": "rows do not hold the routed experts",
}

Baseline = tuple[int, str | None]
"""A group, and the agent if it has rewards of its own there."""

logger = logging.getLogger(__name__)


class _Generate(AsyncHook):
    async def _generate(
        self, args: Any, state: Any, sample: Any, sampling_params: Mapping[str, Any], evaluation: bool
    ) -> Any:
        if not evaluation:
            _check(args, sampling_params)
            self._options.require_advantage(_advantage_of(args), SETTINGS)
        await self._use_engines([f"{args.sglang_router_ip}:{args.sglang_router_port}"])
        task = asyncio.create_task(self._episode(args, sample, sampling_params, evaluation))
        try:
            # With enough groups, the trainer aborts its workers and waits. The gateway would resume.
            while not task.done() and not state.aborted:
                await asyncio.wait([task], timeout=POLL_SECONDS)
        finally:
            task.cancel()
            await asyncio.wait([task])
        episode = _cancelled() if task.cancelled() else task.result()
        # Evaluation averages over samples, and the buffer of partial rollouts takes no lists.
        main_only = evaluation or args.partial_rollout
        rows = training_rows([episode], Limits(), main_only=main_only)
        samples = [_filled(sample, sample_fields(row)) for row in rows]
        return samples[0] if main_only else samples

    async def _episode(
        self, args: Any, sample: Any, sampling_params: Mapping[str, Any], evaluation: bool
    ) -> Episode:
        sampling = {name: sampling_params.get(name) for name in ("stop", *NEUTRAL)}
        sampling["max_tokens"] = sampling_params.get("max_new_tokens")
        sampling["seed"] = sampling_params.get("sampling_seed")
        metadata = {key: value for key, value in (sample.metadata or {}).items() if key != METADATA_KEY}
        fields = {"raw_prompt": sample.prompt, "ground_truth": sample.label, "extra_info": metadata}
        context = args.eval_max_context_len if evaluation else args.rollout_max_context_len
        if sample.group_index is None:
            sample_index, repeat_index = sample.index, 0
        else:
            sample_index, repeat_index = sample.group_index, sample.index % args.n_samples_per_prompt
        episode = await self._gateway.run_episode(
            fields | {"data_source": metadata.get("data_source")},
            self._runner,
            sample_index=sample_index,
            repeat_index=repeat_index,
            **self._options.joined(sampling, max_context_tokens=context),
        )
        if failed_unscored(episode):
            logger.warning(
                "The episode of sample %s failed. %s", sample.index, printable(episode.error or "")
            )
        return episode


class SlimeGenerate(_Generate):
    """Name an instance in slime's `--custom-generate-function-path`."""

    async def __call__(
        self, args: Any, sample: Any, sampling_params: Mapping[str, Any], evaluation: bool = False
    ) -> Any:
        from slime.rollout.sglang_rollout import GenerateState

        return await self._generate(args, GenerateState(args), sample, sampling_params, evaluation)


class MilesGenerate(_Generate):
    """Name an instance in miles' `--custom-generate-function-path`."""

    async def __call__(self, input: Any) -> Any:
        from miles.rollout.base_types import GenerateFnOutput

        samples = await self._generate(
            input.args, input.state, input.sample, input.sampling_params, input.evaluation
        )
        return GenerateFnOutput(samples=samples)


def post_process_rewards(args: Any, samples: list[Any]) -> tuple[list[float], list[float]]:
    """Raw rewards and advantages. A scored episode counts once at each baseline of its group."""
    baselines = _baselines(samples)
    rewards = _rewards_at(baselines, samples)
    means = {baseline: mean(found) for baseline, found in rewards.items()}
    raw = [
        sample.reward if _is_scored(sample) else means.get(baseline, 0.0)
        for sample, baseline in zip(samples, baselines, strict=True)
    ]
    advantage = _advantage_of(args)
    if advantage is None:
        return raw, list(raw)
    scales = {
        key: stdev(found) + 1e-6 for key, found in rewards.items() if advantage == "grpo" and len(found) > 1
    }
    return raw, [
        (reward - means.get(baseline, 0.0)) / scales.get(baseline, 1.0)
        for reward, baseline in zip(raw, baselines, strict=True)
    ]


def keep_group(args: Any, group: list[Any], **_: Any) -> bool:
    """The filter of dynamic sampling: keeps a group in which the rewards at some baseline differ."""
    samples = [
        sample for episode in group for sample in (episode if isinstance(episode, list) else [episode])
    ]
    baselines = _baselines(samples)
    rewards = _rewards_at(baselines, samples)
    trained = {baseline for baseline, sample in zip(baselines, samples, strict=True) if _is_scored(sample)}
    return any(len(set(rewards[baseline])) > 1 for baseline in trained)


def _advantage_of(args: Any) -> str | None:
    """Our name for the trainer's setting, or `None` where it takes the raw rewards."""
    if args.advantage_estimator not in CENTERED_ESTIMATORS or not args.rewards_normalization:
        return None
    return "grpo" if args.advantage_estimator in SCALED_ESTIMATORS and args.grpo_std_normalization else "mean"


def _baselines(samples: list[Any]) -> list[Baseline]:
    own = {
        (sample.group_index, agent)
        for sample in samples
        for agent in _labels(sample).get("agent_rewards", ())
    }
    named = [(sample.group_index, _labels(sample).get("agent")) for sample in samples]
    return [(group, agent if (group, agent) in own else None) for group, agent in named]


def _rewards_at(baselines: list[Baseline], samples: list[Any]) -> dict[Baseline, list[float]]:
    """One for each episode. It counts at a baseline even where it has a reward and no row."""
    by_episode: dict[Baseline, dict[int, float]] = defaultdict(dict)
    for baseline, sample in zip(baselines, samples, strict=True):
        if _is_scored(sample):
            by_episode[baseline][sample.index] = sample.reward
            labels = _labels(sample)
            for agent, reward in {None: labels.get("reward"), **labels.get("agent_rewards", {})}.items():
                if reward is not None:
                    by_episode[sample.group_index, agent].setdefault(sample.index, reward)
    return {baseline: list(rewards.values()) for baseline, rewards in by_episode.items()}


def _labels(sample: Any) -> Mapping[str, Any]:
    """Samples that another generate function made have none."""
    labels: Mapping[str, Any] = (getattr(sample, "metadata", None) or {}).get(METADATA_KEY, {})
    return labels


def _is_scored(sample: Any) -> bool:
    return bool(sample.status.value != "aborted")


def _check(args: Any, sampling_params: Mapping[str, Any]) -> None:
    require_neutral_sampling(sampling_params)
    for name, reason in REFUSED_FLAGS.items():
        if getattr(args, name, None):
            raise ValueError(f"Leave out --{name.replace('_', '-')}: {reason}.")
    if not args.custom_reward_post_process_path:
        raise ValueError(
            f"Add --custom-reward-post-process-path {__name__}.post_process_rewards. Without it, a failed "
            "episode counts in its group's baseline, and slime takes one baseline for the whole batch."
        )


def _cancelled() -> Episode:
    error = "The trainer had enough groups, and aborted the rollout."
    return Episode(group_id="", sample_index=0, repeat_index=0, status="failed", error=error)


def _filled(sample: Any, fields: dict[str, Any]) -> Any:
    filled = deepcopy(sample)
    metadata = (filled.metadata or {}) | fields["metadata"]
    status = type(sample).Status(fields["status"])
    vars(filled).update(fields, rollout_id=sample.index, status=status, metadata=metadata)
    return filled
