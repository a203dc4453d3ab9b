"""One call of a generate function by slime or miles, and what the trainer's flags ask of it."""

from collections.abc import Mapping
from functools import cache
from typing import Any
from uuid import uuid4

from msgspec import Struct

from client_sdk.columns import SAMPLING_MASK, TEACHER_LOGPROBS
from client_sdk.export.extras import Extras
from client_sdk.export.hooks import NEUTRAL, HookOptions, require_neutral_sampling
from client_sdk.export.libraries import importing
from client_sdk.records import Recordable
from client_sdk.running.options import EpisodeOptions

SCALED_ESTIMATORS = ("grpo", "gspo", "cispo")
CENTERED_ESTIMATORS = (*SCALED_ESTIMATORS, "reinforce_plus_plus_baseline")
ADVANTAGE_FLAGS = {
    "mean": "Set --advantage-estimator grpo and --disable-grpo-std-normalization",
    "grpo": "Set --advantage-estimator grpo, with no --disable-*-normalization",
}
REFUSED = {
    "group_rm": "it would replace the episodes' rewards",
    "reward_key": "an episode's reward is a number",
    "eval_reward_key": "an episode's reward is a number",
    "eval_num_gpus": "a gateway has one pool of workers, so training would sample from evaluation's snapshot",
    "chat_template_path": (
        "the gateway applies the template, so give the file to its --chat-template. --tito-model sets it too"
    ),
}
REFUSED_IN_TRAINING = {
    "use_rollout_indexer_replay": "rows do not hold the indexer's choices",
}
REFUSED_WITH_TEACHER = {
    "opd_log_prob_top_k": "rows hold the teacher's logprob of only the sampled token",
    "opd_teacher_urls": "the hook asks the one teacher at --rm-url",
}
REFUSED_SAMPLING = {
    "stop_token_ids": (
        "--rollout-stop-token-ids, and stop_token_ids in --eval-config: the gateway stops at the model's "
        "own stop tokens. For others, give their text to --rollout-stop"
    ),
    "min_new_tokens": "--eval-min-new-tokens, and min_new_tokens in --eval-config: a session has no minimum",
}


class Call(Struct, frozen=True):
    """What the two trainers share. Each has flags that the other lacks, so `_flag` reads those."""

    args: Any
    state: Any
    sample: Any
    sampling_params: Mapping[str, Any]
    evaluation: bool

    def check(self) -> None:
        self._refuse(REFUSED)
        for name, flags in REFUSED_SAMPLING.items():
            if self.sampling_params.get(name):
                raise ValueError(f"Leave out {flags}.")
        if any(getattr(source, "apply_chat_template", False) for source in self._template_settings()):
            raise ValueError(
                "Leave out --apply-chat-template: the agent needs the plain prompt, and the gateway applies "
                "the template."
            )
        if not self.evaluation:
            self._check_training()

    def router(self) -> str:
        return f"{self.args.sglang_router_ip}:{self.args.sglang_router_port}"

    def adapter(self) -> str | None:
        return None

    def record(self) -> list[Recordable]:
        replays = not self.evaluation and self._flag("use_rollout_routing_replay")
        return ["routed_experts"] if replays else []

    def record_flags(self) -> dict[str, str]:
        return {"routed_experts": "Set --use-rollout-routing-replay"}

    def teacher_url(self) -> str | None:
        """The trainer's reward function would ask it, but an episode's own reward replaces that."""
        if self.evaluation or not self._flag("use_opd") or self._flag("opd_type") != "sglang":
            return None
        if not self._flag("rm_url"):
            raise ValueError("--opd-type sglang needs the teacher's URL as --rm-url.")
        return str(self.args.rm_url).rstrip("/").removesuffix("/generate")

    def extras(self) -> Extras:
        """What the trainer reads from every sample, an aborted one too."""
        columns = {SAMPLING_MASK.name} & set(self.record())
        if self.teacher_url():
            columns.add(TEACHER_LOGPROBS.name)
        if "routed_experts" not in self.record():
            return Extras(frozenset(columns))
        return Extras(frozenset(columns), (self.args.num_layers, self._experts_per_token()))

    async def group_size(self) -> int | None:
        """`None` if the trainer has no more use for the sample's group."""
        return int(self.args.n_samples_per_prompt)

    def episode_options(self, own: HookOptions) -> EpisodeOptions:
        sampling = {name: self.sampling_params.get(name) for name in ("stop", *NEUTRAL)}
        sampling["max_tokens"] = self.sampling_params.get("max_new_tokens")
        sampling["seed"] = self.sampling_params.get("sampling_seed")
        context = self.args.eval_max_context_len if self.evaluation else self.args.rollout_max_context_len
        return own.joined(
            sampling,
            max_context_tokens=context,
            template_kwargs=self._template_kwargs(),
            adapter=self.adapter(),
            record=self.record(),
        )

    def takes_lists(self) -> bool:
        # Evaluation averages over samples.
        return not self.evaluation and self._no_lists_cause() is None

    def one_row_cause(self) -> str | None:
        """The setting under which training fails, or loses rows unseen, if an episode has several."""
        if self.evaluation:
            return None
        return self._no_lists_cause() or self._counts_rows_cause()

    def rollout_id(self) -> Any:
        return self.sample.index

    def _experts_per_token(self) -> int:
        return int(self.args.moe_router_topk)

    def _check_training(self) -> None:
        replays_masks = "sampling_mask" in self.record()
        require_neutral_sampling(self.sampling_params, replays_masks=replays_masks)
        if replays_masks and (self.sampling_params.get("top_k") or 0) < 1:
            raise ValueError(
                f"With top_p={self.sampling_params['top_p']}, the trainer replays the set that each token "
                "was drawn from, and SGLang returns only sets of a bounded size. Add --rollout-top-k."
            )
        self._refuse(REFUSED_IN_TRAINING)
        if self.teacher_url():
            self._refuse(REFUSED_WITH_TEACHER)
            if self.sampling_params.get("temperature") != 1:
                raise ValueError(
                    "With --opd-type sglang, set --rollout-temperature 1: the teacher scores at no other."
                )
        if not self.args.custom_reward_post_process_path:
            raise ValueError(
                "Add --custom-reward-post-process-path client_sdk.export.slime_hook.post_process_rewards. "
                "Without it, a failed episode counts in its group's baseline, and slime takes one baseline "
                "for the whole batch."
            )

    def _no_lists_cause(self) -> str | None:
        return self._first_set("partial_rollout")

    def _counts_rows_cause(self) -> str | None:
        # Micro-batches of a fixed size must divide among the ranks.
        if not getattr(self.args, "use_dynamic_batch_size", True):
            return "Without --use-dynamic-batch-size"
        return None

    def _template_settings(self) -> list[Any]:
        """Each place that may have set how this sample's prompt is rendered."""
        return [self.args]

    def _template_kwargs(self) -> dict[str, Any]:
        first, *others = (
            getattr(source, "apply_chat_template_kwargs", None) or {} for source in self._template_settings()
        )
        if any(other != first for other in others):
            raise ValueError(
                "The datasets of --eval-config differ in apply_chat_template_kwargs, and a sample does not "
                "name its dataset. Give each a hook of its own in custom_generate_function_path."
            )
        return dict(first)

    def _refuse(self, reasons: Mapping[str, str]) -> None:
        for name, reason in reasons.items():
            if self._flag(name):
                raise ValueError(f"Leave out {_spelled(name)}: {reason}.")

    def _first_set(self, *names: str) -> str | None:
        return next((f"With {_spelled(name)}" for name in names if self._flag(name)), None)

    def _rolls_out_with(self, module: str) -> bool:
        return str(self._flag("rollout_function_path")).startswith(f"{module}.")

    def _flag(self, name: str) -> Any:
        return getattr(self.args, name, None)


class SlimeCall(Call, frozen=True):
    def record(self) -> list[Recordable]:
        if self.evaluation or self.sampling_params.get("top_p") in (None, 1):
            return super().record()
        return [*super().record(), "sampling_mask"]

    def record_flags(self) -> dict[str, str]:
        return super().record_flags() | {"sampling_mask": "Set --rollout-top-p below 1, and --rollout-top-k"}

    def is_fully_async(self) -> bool:
        return self._rolls_out_with("slime.rollout.fully_async_rollout")

    def _no_lists_cause(self) -> str | None:
        if self.is_fully_async():
            return "With the fully asynchronous --rollout-function-path"
        return super()._no_lists_cause()

    def _counts_rows_cause(self) -> str | None:
        return self._first_set("log_passrate") or super()._counts_rows_cause()

    def _template_settings(self) -> list[Any]:
        if not self.evaluation:
            return [self.args]
        path = getattr(self.sample, "generate_function_path", None)
        datasets = self._flag("eval_datasets") or []
        return [one for one in datasets if one.custom_generate_function_path == path] or [self.args]


class MilesCall(Call, frozen=True):
    def is_multi_lora(self) -> bool:
        return self._rolls_out_with("miles.rollout.multi_lora.async_rollout")

    async def group_size(self) -> int | None:
        if not self.is_multi_lora():
            return await super().group_size()
        with importing("miles", "MilesGenerate"):
            from miles.ray.multi_lora.controller import AdaptersCache

        # The slot of an adapter that has retired may hold another by now.
        adapter = await AdaptersCache().get(self._slot().name)
        return int(adapter.config.n_samples_per_prompt) if adapter else None

    def adapter(self) -> str | None:
        if slot := self._slot():
            return f"__miles_slot_{slot.slot}"
        has_adapter = self._flag("lora_rank") or self._flag("lora_adapter_path")
        return "miles_lora" if has_adapter and not self._flag("lora_train_only") else None

    def episode_options(self, own: HookOptions) -> EpisodeOptions:
        options = super().episode_options(own)
        if self._slot():
            # A slot gets new weights, and new tenants, with no flush of the prefix cache.
            options["cache_salt"] = uuid4().hex
        return options

    def rollout_id(self) -> Any:
        # miles works out a dynamic batch size only for samples that have none, and then fails without it.
        return None if self._flag("use_dynamic_global_batch_size") else super().rollout_id()

    def _experts_per_token(self) -> int:
        # The flag is Megatron's.
        if self._flag("train_backend") == "fsdp":
            return _configured_experts_per_token(self.args.hf_checkpoint)
        return super()._experts_per_token()

    def _slot(self) -> Any:
        return getattr(self.sample, "adapter", None)

    def _no_lists_cause(self) -> str | None:
        return self._first_set("recompute_logprobs_via_prefill") or super()._no_lists_cause()

    def _counts_rows_cause(self) -> str | None:
        if self._flag("train_backend") == "fsdp":
            return "With --train-backend fsdp"
        cause = self._first_set(
            "multi_lora_n_adapters",
            "use_dynamic_global_batch_size",
            "indep_dp",
            "delay_split_train_data_by_dp",
        )
        return cause or super()._counts_rows_cause()


def advantage_of(args: Any) -> str | None:
    """Our name for the trainer's setting, or `None` where it takes the raw rewards."""
    if args.advantage_estimator not in CENTERED_ESTIMATORS or not args.rewards_normalization:
        return None
    return "grpo" if args.advantage_estimator in SCALED_ESTIMATORS and args.grpo_std_normalization else "mean"


@cache
def _configured_experts_per_token(checkpoint: str) -> int:
    with importing("miles", "MilesGenerate"):
        from miles.utils.hf_config import load_hf_config

    return int(load_hf_config(checkpoint).get_text_config().num_experts_per_tok)


def _spelled(name: str) -> str:
    return f"--{name.replace('_', '-')}"
