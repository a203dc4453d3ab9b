"""What the trainers' hooks share."""

from collections.abc import Collection, Mapping
from typing import Any, Unpack, cast

import msgspec
from msgspec import UNSET

from client_sdk.client import GatewayClient
from client_sdk.export.workers import Workers
from client_sdk.records import NEUTRAL_SAMPLING, Recordable
from client_sdk.runners.base import Runners, require_runners
from client_sdk.running.options import EpisodeOptions, Plan

NEUTRAL: dict[str, Any] = msgspec.to_builtins(NEUTRAL_SAMPLING)


class HookOptions:
    """A hook's episode options, checked when it is made, and joined with the trainer's on each call."""

    def __init__(self, runner: Runners, options: EpisodeOptions) -> None:
        require_runners(runner)
        plan = Plan.of(options)
        if options.get("session_id") is not None:
            raise TypeError("session_id names one session, and a hook opens many.")
        self.options = options
        self.sampling: dict[str, Any] = msgspec.to_builtins(options.get("sampling") or {}, enc_hook=dict)
        if taken := self.sampling.keys() & NEUTRAL.keys():
            raise ValueError(f"The hook takes {min(taken)} from the trainer. Set it there, not in sampling.")
        for name, agent in (plan.session.agents or {}).items():
            if agent.train and (taken := msgspec.to_builtins(agent.sampling).keys() & NEUTRAL.keys()):
                raise ValueError(
                    f"The hook takes {min(taken)} from the trainer, for the trained agent {name!r} too. "
                    'Set it there, or give that agent {"train": False}.'
                )
        advantage = options.get("advantage")
        if callable(advantage):
            raise ValueError(
                "A function as advantage cannot reach a trainer that computes its own from the rewards. "
                "Use the trainer's own settings, or train on to_arrays."
            )
        self.advantage = advantage
        self._record = plan.session.record
        of_trained = [agent.adapter for agent in (plan.session.agents or {}).values() if agent.train]
        self._adapters = {name for name in (plan.session.adapter or UNSET, *of_trained) if name is not UNSET}

    def require_adapter(self, trained: str | None) -> None:
        """`trained` is the name that the trainer loads its adapter under, if it has one."""
        if others := self._adapters - {trained}:
            raise ValueError(
                f"The trainer updates {f'the adapter {trained!r}' if trained else 'the base model'}, so "
                f"trained tokens cannot come from adapter={min(others, key=str)!r}. Leave the option out, "
                'or give it to an agent with {"train": False}.'
            )

    def require_record(self, replayed: Collection[Recordable], settings: Mapping[str, str]) -> None:
        """`replayed` is what the trainer is set to take. `settings` says how to set it to each."""
        if unused := set(self._record) - set(replayed):
            way_out = settings.get(min(unused), "It has no field for that, so train on to_arrays")
            raise ValueError(
                f"The trainer would not use record=[{min(unused)!r}]. {way_out}, or leave the option out."
            )

    def require_advantage(self, computed: str | None, settings: Mapping[str, str]) -> None:
        """`computed` is our name for what the trainer is set to. `settings` says how to set it to each."""
        if self.advantage not in (None, computed):
            way_out = settings.get(str(self.advantage), "It has none like this one, so train on to_arrays")
            raise ValueError(
                f"The trainer computes its own advantages, and is not set to advantage={self.advantage!r}. "
                f"{way_out}, or leave the option out."
            )

    def joined(self, sampling: Mapping[str, Any], **defaults: Any) -> EpisodeOptions:
        """`sampling` and `defaults` come from the trainer's settings. The hook's own options win.

        `sampling` and `template_kwargs` are joined key by key. The trainer's `adapter` and `record` cannot be
        overruled.
        """
        options = {**defaults, **self.options, "record": defaults.get("record")}
        given = {name: value for name, value in sampling.items() if value is not None}
        options["sampling"] = given | self.sampling
        if kwargs := defaults.get("template_kwargs"):
            options["template_kwargs"] = {**kwargs, **(self.options.get("template_kwargs") or {})}
        if adapter := defaults.get("adapter"):
            self.require_adapter(adapter)
            options["adapter"] = adapter
        return cast(EpisodeOptions, options)


def require_neutral_sampling(settings: Mapping[str, Any], *, replays_masks: bool = False) -> None:
    scored = ("temperature", "top_p", "top_k") if replays_masks else ("temperature",)
    for name, neutral in NEUTRAL.items():
        value = settings.get(name)
        if name not in scored and value not in (None, neutral) and (name, value) != ("top_k", 0):
            raise ValueError(
                f"The trainer samples with {name}={value}, but scores tokens as if they came from "
                f"the whole distribution. Set it to {neutral} for training."
            )


class AsyncHook:
    """The base of hooks that run in the trainer's event loop, against workers that the trainer started."""

    def __init__(self, gateway: GatewayClient, runner: Runners, **options: Unpack[EpisodeOptions]) -> None:
        if not isinstance(gateway, GatewayClient):
            raise TypeError(f"The first argument must be a GatewayClient, not {gateway!r:.80}")
        self._gateway = gateway
        self._runner = runner
        self._options = HookOptions(runner, options)
        self._workers = Workers(gateway)
