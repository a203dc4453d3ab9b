"""Plugs a runner into TRL's `AsyncGRPOTrainer`."""

from collections.abc import Callable
from typing import Any, Unpack

from client_sdk.client import GatewayClient
from client_sdk.export.hooks import AsyncHook, require_neutral_sampling
from client_sdk.export.trl import to_trl_rollout
from client_sdk.records import Recordable
from client_sdk.runners.base import Runners, Sample
from client_sdk.running.options import EpisodeOptions

__all__ = ["AsyncTrlRollout"]


class AsyncTrlRollout(AsyncHook):
    """Await it in `generate_one` of an `AsyncRolloutLoop`. `to_sample` makes a sample of the prompt."""

    def __init__(
        self,
        gateway: GatewayClient,
        runner: Runners,
        *,
        to_sample: Callable[[Any], Sample] = lambda prompt: {"raw_prompt": prompt},
        **options: Unpack[EpisodeOptions],
    ) -> None:
        super().__init__(gateway, runner, **options)
        self._to_sample = to_sample

    async def __call__(self, loop: Any, prompt: Any, group_id: int) -> Any:
        episode = await self._gateway.run_episode(
            self._to_sample(prompt), self._runner, group_id=str(group_id), **self._options_for(loop)
        )
        return to_trl_rollout(episode)

    def _options_for(self, loop: Any) -> EpisodeOptions:
        config = loop.config
        require_neutral_sampling(vars(config), replays_masks=loop.sampling_replay)
        record: list[Recordable] = ["sampling_mask"] if loop.sampling_replay else []
        self._options.require_record(record, {"sampling_mask": "Set top_k"})
        if config.score_centering:
            raise ValueError(
                "Score centering needs the likeliest tokens at each position, which rows do not hold. "
                "Set score_centering=False."
            )
        self._options.require_advantage("grpo", {})
        # TRL keeps a version loaded for as long as its episodes are fresh enough to train on.
        adapter = loop.lora_name and f"{loop.lora_name}-v{loop.model_version}"
        self._options.require_adapter(adapter)
        sampling = {"temperature": config.temperature, "max_tokens": config.max_completion_length}
        if record:
            sampling |= {"top_p": config.top_p, "top_k": config.top_k}
        return self._options.joined(
            sampling,
            record=record,
            template_kwargs=config.chat_template_kwargs,
            adapter=adapter,
        )
