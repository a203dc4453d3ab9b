"""Plugs a runner into verl, as an agent loop."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from functools import cache, partial
from typing import Any, Unpack

import numpy as np
from msgspec import Struct

from client_sdk.batch import Batch
from client_sdk.client import GatewayClient
from client_sdk.episode import Episode
from client_sdk.errors import BatchFailed
from client_sdk.export.baselines import SAME_MAIN_AGENT, entries_of, require_one_baseline
from client_sdk.export.hooks import NEUTRAL, AsyncHook, require_neutral_sampling
from client_sdk.export.images import Vision, pictures
from client_sdk.export.libraries import importing
from client_sdk.export.rows import Limits, TrainingRow, by_episode, training_rows
from client_sdk.export.verl import QueueRecords, add_session, extra_fields, num_turns, scores, sessions_of
from client_sdk.export.verl_workers import WorkerWatch
from client_sdk.records import Recordable
from client_sdk.runners.base import Runners
from client_sdk.running.options import EpisodeOptions
from client_sdk.running.scheduler import report_failures

__all__ = ["VerlLoop"]

ADAPTER = "verl_actor_lora_name"
SETTINGS = {
    "mean": "Set algorithm.adv_estimator=grpo and algorithm.norm_adv_by_std_in_grpo=False",
    "grpo": "Set algorithm.adv_estimator=grpo and algorithm.norm_adv_by_std_in_grpo=True",
    "rloo": "Set algorithm.adv_estimator=rloo",
}
REPLAY_SETTINGS = {"routed_experts": "Set actor_rollout_ref.rollout.enable_rollout_routing_replay=True"}
NO_PROCESSOR = "verl found no processor for actor_rollout_ref.model.path"
RESIZING = ("min_pixels", "max_pixels", "size")


class AgentLoop(Struct):
    """All that verl uses of an agent loop."""

    run: Callable[..., Awaitable[list[Any]]]


class _Group(Struct):
    episodes: list[asyncio.Task[Episode]]
    rows: asyncio.Task[list[list[TrainingRow]]]
    """Those of each episode, once all have ended."""


class VerlLoop(AsyncHook):
    """Name an instance as `_target_` in verl's agent loop file. verl calls it for each episode's loop."""

    def __init__(self, gateway: GatewayClient, runner: Runners, **options: Unpack[EpisodeOptions]) -> None:
        super().__init__(gateway, runner, **options)
        self._groups: dict[str, _Group] = {}
        self._watch = WorkerWatch(self._workers.use)

    def __call__(
        self, *, trainer_config: Any, server_manager: Any, processor: Any = None, **_: Any
    ) -> AgentLoop:
        config = trainer_config.config
        rollout = config.actor_rollout_ref.rollout
        if not config.trainer.get("use_v1"):
            raise ValueError("VerlLoop needs trainer.use_v1=True. For the older trainer, use to_verl.")
        if rollout.name != "sglang":
            raise ValueError(f"VerlLoop needs actor_rollout_ref.rollout.name=sglang, not {rollout.name}.")
        require_neutral_sampling(rollout)
        self._options.require_advantage(_advantage_of(config.algorithm), SETTINGS)
        self._options.require_adapter(_adapter_of(config.actor_rollout_ref.model))
        self._options.require_record(_record_of(rollout), REPLAY_SETTINGS)
        settings = config.data.get("mm_processor_kwargs") or {}
        vision = Vision(
            processor, NO_PROCESSOR, {name: settings[name] for name in RESIZING if name in settings}
        )
        return AgentLoop(partial(self._run, config, server_manager, vision))

    async def _run(
        self, config: Any, servers: Any, vision: Vision, sampling_params: Mapping[str, Any], /, **fields: Any
    ) -> list[Any]:
        """Waits for the whole group, since what an episode gives depends on how the others ended."""
        uid = fields["uid"]
        if uid not in self._groups:
            self._groups[uid] = _Group([], asyncio.create_task(self._settle(uid, config, vision)))
        group = self._groups[uid]
        position = len(group.episodes)
        group.episodes.append(asyncio.create_task(self._episode(config, servers, sampling_params, fields)))
        rows = await group.rows
        return [await _output(row, fields["global_steps"], vision) for row in rows[position]]

    async def _settle(self, uid: str, config: Any, vision: Vision) -> list[list[TrainingRow]]:
        # verl starts a group's episodes together in one worker, so all have joined before the first ends.
        tasks = self._groups[uid].episodes
        try:
            await tasks[0]
            batch = Batch([await task for task in tasks])
        finally:
            del self._groups[uid]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        # Raising makes verl tag the group `failure`. A `finished` group with no rows would break its filter.
        report_failures(batch)
        if not any(episode.scored for episode in batch.episodes):
            raise BatchFailed(
                f"No episode of the group has a reward. The first: {batch.episodes[0]!r}", batch
            )
        # verl asks its teacher about only the last row that a loop returns.
        has_teacher = bool((config.get("distillation") or {}).get("enabled"))
        rows = training_rows(batch, Limits(), main_only=has_teacher)
        if all(row.baseline is None for row in rows):
            return sessions_of(rows)
        if await _is_validation(uid):
            # verl scores an episode by its last row, and takes no baseline.
            return [[row for row in found if row.counts] for found in by_episode(rows)]
        if has_teacher:
            require_one_baseline(entries_of(rows), "verl with distillation.enabled", SAME_MAIN_AGENT)
        return await asyncio.to_thread(_put_other_agents, sessions_of(rows), batch, vision)

    async def _episode(
        self, config: Any, servers: Any, sampling_params: Mapping[str, Any], fields: dict[str, Any]
    ) -> Episode:
        # An agent loop has no public way to learn the workers' addresses.
        await self._watch.follow(servers._load_balancer)
        rollout = config.actor_rollout_ref.rollout
        options = self._options.joined(
            {name: sampling_params.get(name) for name in NEUTRAL},
            max_context_tokens=rollout.prompt_length + rollout.response_length,
            template_kwargs=dict(config.data.get("apply_chat_template_kwargs") or {}),
            adapter=_adapter_of(config.actor_rollout_ref.model),
            record=_record_of(rollout),
        )
        sample = dict(fields)
        repeat_index = sample.pop("session_id")
        index = str(sample.get("index"))
        return await self._gateway.run_episode(
            sample,
            self._runner,
            group_id=sample["uid"],
            sample_index=int(index) if index.isdecimal() else 0,
            repeat_index=repeat_index,
            **options,
        )


def _adapter_of(model: Any) -> str | None:
    """FSDP has its rank in `lora_rank`, and Megatron in `lora.rank`."""
    lora = model.get("lora") or {}
    has_lora = model.get("lora_rank") or lora.get("rank")
    return ADAPTER if has_lora and not lora.get("merge") else None


def _record_of(rollout: Any) -> list[Recordable]:
    return ["routed_experts"] if rollout.get("enable_rollout_routing_replay") else []


def _advantage_of(algorithm: Any) -> str:
    if algorithm.adv_estimator != "grpo":
        return str(algorithm.adv_estimator)
    return "grpo" if algorithm.get("norm_adv_by_std_in_grpo", True) else "mean"


async def _is_validation(uid: str) -> bool:
    """verl does not tell an agent loop, but has tagged the uid in the partition that its rows go to."""
    with importing("transfer_queue", "VerlLoop"):
        import transfer_queue

    return uid in (await transfer_queue.async_kv_list("val")).get("val", {})


def _put_other_agents(
    sessions: list[list[TrainingRow]], batch: Batch, vision: Vision
) -> list[list[TrainingRow]]:
    """Gives the first agent's rows. verl would put all that a loop returns under one uid and one reward."""
    count = len(batch.episodes)
    records = QueueRecords([], [], [], {})
    global_steps = batch.episodes[0].sample["global_steps"]
    for session, rows in enumerate(sessions[count:], count):
        add_session(records, rows, session, global_steps, {"metrics": {}}, vision)
    records.put()
    return sessions[:count]


@cache
def _output_class() -> Any:
    with importing("verl", "VerlLoop"):
        from verl.experimental.agent_loop import AgentLoopOutput

    class Output(AgentLoopOutput):  # type: ignore[misc]
        """verl's own class has one reward, which it lays on the last token."""

        rm_scores: list[float]

        def as_dict(self) -> dict[str, Any]:
            fields: dict[str, Any] = super().as_dict()
            return fields | {"rm_scores": fields["rm_scores"].new_tensor(self.rm_scores)}

    return Output


async def _output(row: TrainingRow, global_steps: int, vision: Vision) -> Any:
    extras: dict[str, Any] = {}
    if row.trajectory.images:
        # verl makes the tensors itself, but does not compare them with the ids.
        await asyncio.to_thread(vision.inputs, row)
        extras["multi_modal_data"] = {"images": await asyncio.to_thread(pictures, row)}
    if (experts := row.trajectory.routed_experts) is not None:
        extras["routed_experts"] = experts.astype(np.int16)
    return _output_class()(
        **extras,
        prompt_ids=row.prompt_ids,
        response_ids=row.response_ids,
        response_mask=row.mask,
        response_logprobs=row.logprobs,
        reward_score=row.reward,
        rm_scores=scores(row).tolist(),
        num_turns=num_turns(row),
        metrics={"generate_sequences": row.episode.seconds},
        extra_fields=extra_fields(row, global_steps),
    )
