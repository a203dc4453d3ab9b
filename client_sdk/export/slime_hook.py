"""Plugs a runner into slime or miles: a generate function, reward post-processing and a group filter."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Mapping
from copy import deepcopy
from statistics import mean, stdev
from typing import Any, Unpack

from client_sdk.batch import Batch
from client_sdk.client import GatewayClient
from client_sdk.episode import Episode, failed_unscored
from client_sdk.export.hooks import AsyncHook
from client_sdk.export.images import Vision
from client_sdk.export.libraries import importing
from client_sdk.export.rows import Limits, training_rows
from client_sdk.export.slime import METADATA_KEY, sample_fields
from client_sdk.export.slime_calls import ADVANTAGE_FLAGS, Call, MilesCall, SlimeCall, advantage_of
from client_sdk.formats.values import printable
from client_sdk.runners.base import Runners
from client_sdk.running.options import EpisodeOptions
from client_sdk.teacher import is_asked_about, score_tokens

__all__ = ["MilesGenerate", "SlimeGenerate", "keep_group", "post_process_rewards"]

POLL_SECONDS = 0.25
NO_PROCESSOR = "It found no processor in --hf-checkpoint"

Group = tuple[str | None, int]
"""With several adapters, miles counts each one's groups from 0. So this is an adapter, and its count."""
Baseline = tuple[Group, str | None]
"""A group, and the agent if it has rewards of its own there."""

logger = logging.getLogger(__name__)


class _Generate(AsyncHook):
    def __init__(self, gateway: GatewayClient, runner: Runners, **options: Unpack[EpisodeOptions]) -> None:
        super().__init__(gateway, runner, **options)
        self._router: str | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._has_warned = False
        self._has_checked_teacher = False
        self._checking_teacher = asyncio.Lock()

    async def _generate(self, call: Call) -> Any:
        """A client belongs to one loop, and slime's fully asynchronous rollout evaluates in a second."""
        if self._loop is None or not self._loop.is_running():
            self._loop = asyncio.get_running_loop()
        if self._loop is asyncio.get_running_loop():
            return await self._samples(call)
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(self._samples(call), self._loop))

    async def _samples(self, call: Call) -> Any:
        call.check()
        if not call.evaluation:
            self._options.require_advantage(advantage_of(call.args), ADVANTAGE_FLAGS)
            self._options.require_adapter(call.adapter())
            self._options.require_record(call.record(), call.record_flags())
        await self._use_router(call.router())
        task = asyncio.create_task(self._episode(call))
        try:
            # With enough groups, the trainer aborts its workers and waits. The gateway would resume.
            while not task.done() and not call.state.aborted:
                await asyncio.wait([task], timeout=POLL_SECONDS)
        finally:
            task.cancel()
            await asyncio.wait([task])
        return await self._samples_of(_cancelled() if task.cancelled() else task.result(), call)

    async def _use_router(self, address: str) -> None:
        self._router = self._router or address
        if address != self._router:
            raise ValueError(
                f"The trainer samples through two routers, {self._router} and {address}, and a gateway has "
                "one pool of workers. Give the second a hook and a gateway of its own."
            )
        await self._workers.use([address])

    async def _episode(self, call: Call) -> Episode:
        sample, group_size = call.sample, await call.group_size()
        if group_size is None:
            return _cancelled()
        metadata = {key: value for key, value in (sample.metadata or {}).items() if key != METADATA_KEY}
        fields = {"raw_prompt": sample.prompt, "ground_truth": sample.label, "extra_info": metadata}
        if sample.group_index is None:
            sample_index, repeat_index = sample.index, 0
        else:
            sample_index, repeat_index = sample.group_index, sample.index % group_size
        episode = await self._gateway.run_episode(
            fields | {"data_source": metadata.get("data_source")},
            self._runner,
            sample_index=sample_index,
            repeat_index=repeat_index,
            **call.episode_options(self._options),
        )
        if failed_unscored(episode):
            logger.warning(
                "The episode of sample %s failed. %s", sample.index, printable(episode.error or "")
            )
        if episode.scored and (url := call.teacher_url()):
            await self._ask_teacher(episode, url)
        return episode

    async def _ask_teacher(self, episode: Episode, url: str) -> None:
        """The vocabularies are compared on the first episode that it scores. The others wait for that."""
        async with self._checking_teacher:
            if not self._has_checked_teacher:
                await score_tokens(Batch([episode], await self._gateway.vocabulary()), url, progress=False)
                self._has_checked_teacher = any(map(is_asked_about, episode.trajectories))
                return
        await score_tokens(Batch([episode]), url, check_vocabulary=False, progress=False)

    async def _samples_of(self, episode: Episode, call: Call) -> Any:
        cause = call.one_row_cause()
        main_only = call.evaluation or cause is not None
        rows = training_rows([episode], Limits(), main_only=main_only, required=call.extras())
        loses_rows = rows[0].counts and rows[0].left_out and len(episode.trajectories) > 1
        if cause and loses_rows and not self._has_warned:
            self._has_warned = True
            logger.warning("%s, the trainer takes one row an episode. Only main rows are trained.", cause)
        vision = Vision(getattr(call.state, "processor", None), NO_PROCESSOR)
        samples = [_filled(call, await asyncio.to_thread(sample_fields, row, vision)) for row in rows]
        return samples if call.takes_lists() else samples[0]


class SlimeGenerate(_Generate):
    """Name an instance in slime's `--custom-generate-function-path`."""

    async def __call__(
        self, args: Any, sample: Any, sampling_params: Mapping[str, Any], evaluation: bool = False
    ) -> Any:
        with importing("slime", "SlimeGenerate"):
            from slime.rollout.sglang_rollout import GenerateState

        call = SlimeCall(args, GenerateState(args), sample, sampling_params, evaluation)
        try:
            return await self._generate(call)
        except Exception as error:
            if evaluation or not call.is_fully_async():
                raise
            # That rollout logs errors and goes on. But the trainer sorts each batch by `int(index)`.
            logger.error("The run cannot go on: %s", error)
            refused = _filled(call, {"status": "failed", "reward": 0.0, "metadata": {}})
            refused.index = _Unreadable(error)
            return refused


class MilesGenerate(_Generate):
    """Name an instance in miles' `--custom-generate-function-path`."""

    async def __call__(self, input: Any) -> Any:
        with importing("miles", "MilesGenerate"):
            from miles.rollout.base_types import GenerateFnOutput

        call = MilesCall(input.args, input.state, input.sample, input.sampling_params, input.evaluation)
        try:
            return GenerateFnOutput(samples=await self._generate(call))
        except Exception as error:
            # An episode's own failure is in its status. What is raised, every episode would meet.
            if call.is_multi_lora():
                with importing("miles", "MilesGenerate"):
                    from miles.rollout.multi_lora.async_rollout import AsyncMultiLoRAWorker

                # Its thread is started again if it dies with no failure on record.
                AsyncMultiLoRAWorker.global_worker.failure = error
            raise _RunRefused(str(error)) from error


class _RunRefused(BaseException):
    """miles logs any `Exception` and draws more prompts, for ever."""


class _Unreadable:
    """A number that raises `error` in whoever reads it."""

    def __init__(self, error: Exception) -> None:
        self._error = error

    def __int__(self) -> int:
        raise self._error


def post_process_rewards(args: Any, samples: list[Any]) -> tuple[list[float], list[float]]:
    """Raw rewards and advantages. A scored episode counts once at each baseline of its group."""
    baselines = _baselines(samples)
    rewards = _rewards_at(baselines, samples)
    means = {baseline: mean(found) for baseline, found in rewards.items()}
    raw = [
        sample.reward if _is_scored(sample) else means.get(baseline, 0.0)
        for sample, baseline in zip(samples, baselines, strict=True)
    ]
    advantage = advantage_of(args)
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


def _baselines(samples: list[Any]) -> list[Baseline]:
    own = {
        (_group(sample), agent) for sample in samples for agent in _labels(sample).get("agent_rewards", ())
    }
    named = [(_group(sample), _labels(sample).get("agent")) for sample in samples]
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
                    by_episode[_group(sample), agent].setdefault(sample.index, reward)
    return {baseline: list(rewards.values()) for baseline, rewards in by_episode.items()}


def _group(sample: Any) -> Group:
    adapter = getattr(sample, "adapter", None)
    return adapter.name if adapter else None, sample.group_index


def _labels(sample: Any) -> Mapping[str, Any]:
    """Samples that another generate function made have none."""
    labels: Mapping[str, Any] = (getattr(sample, "metadata", None) or {}).get(METADATA_KEY, {})
    return labels


def _is_scored(sample: Any) -> bool:
    return bool(sample.status.value != "aborted")


def _cancelled() -> Episode:
    error = "The trainer had enough groups, and aborted the rollout."
    return Episode(group_id="", sample_index=0, repeat_index=0, status="failed", error=error)


def _filled(call: Call, fields: dict[str, Any]) -> Any:
    filled = deepcopy(call.sample)
    metadata = (filled.metadata or {}) | fields["metadata"]
    status = type(filled).Status(fields["status"])
    # The data set's images count only if the agent sent them, and then the row has them.
    vars(filled).update(multimodal_inputs=None, multimodal_train_inputs=None)
    vars(filled).update(fields, rollout_id=call.rollout_id(), status=status, metadata=metadata)
    return filled
