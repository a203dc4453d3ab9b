"""The flags that an SGLang worker was started with, and those of them that the gateway refuses."""

from typing import Any

import msgspec
from msgspec import Struct

from client_sdk.records import Recordable
from gateway_service.engines.experts import EXPERTS_FLAG
from gateway_service.engines.failures import Unfit
from gateway_service.engines.profile import parse

TOKEN_SPACE_FLAG = "--enable-token-space-processor"
TRUNCATES = "runs with --allow-auto-truncate, which cuts prompts in silence. Start it without"
NO_EXPERTS = f"That takes SGLang started with {EXPERTS_FLAG}"
NO_MASKS = "That takes SGLang 1.0 or later, which has `return_sampling_mask` and --sampling-mask-max-tokens"
# Each of these is in every request, or changes no id.
HARMLESS_PREFERENCES = {
    *("max_new_tokens", "temperature", "top_p", "top_k", "min_p", "stop_token_ids"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty"),
    *("skip_special_tokens", "spaces_between_special_tokens", "no_stop_trim", "stream_interval"),
}
EAGLES = ("EAGLE", "EAGLE3", "NEXTN", "FROZEN_KV_MTP")
# The longest prompt is this much shorter than the longest prompt with its reply.
INPUT_MARGIN = 6


class Settings(Struct):
    """From /server_info. /get_model_info has the first three."""

    model_path: str | None = None
    tokenizer_path: str | None = None
    preferred_sampling_params: dict[str, Any] | None = None
    version: str | None = None
    max_req_input_len: int | None = None
    allow_auto_truncate: bool | None = None
    skip_tokenizer_init: bool | None = None
    enable_lora: bool | None = None
    enable_token_space_processor: bool | None = None
    enable_deterministic_inference: bool | None = None
    speculative_algorithm: str | None = None
    speculative_adaptive: bool | None = None
    speculative_eagle_topk: int | None = None
    speculative_num_steps: int | None = None
    speculative_num_draft_tokens: int | None = None
    speculative_accept_threshold_single: float | None = None
    speculative_accept_threshold_acc: float | None = None
    enable_return_routed_experts: bool | None = None
    sampling_mask_max_tokens: int | None = None
    watermark_default_enabled: bool | None = None
    watermark_enforce_all: bool | None = None

    def refuse_unfit(self) -> None:
        if self.allow_auto_truncate:
            raise Unfit(TRUNCATES)
        thresholds = {
            "--speculative-accept-threshold-single": self.speculative_accept_threshold_single,
            "--speculative-accept-threshold-acc": self.speculative_accept_threshold_acc,
        }
        for flag, value in thresholds.items():
            if value is not None and value < 1:
                raise Unfit(
                    f"runs with {flag} {value}, which takes draft tokens more often than the model would. "
                    "Start it without"
                )
        if self.watermark_enforce_all or self.watermark_default_enabled:
            key = "enforce_all" if self.watermark_enforce_all else "default_enabled"
            raise Unfit(
                f"runs with {key} in --watermark-config, which changes what is sampled. Start it without"
            )
        if keys := sorted((self.preferred_sampling_params or {}).keys() - HARMLESS_PREFERENCES):
            raise Unfit(
                f"runs with {', '.join(keys)} in --preferred-sampling-params, "
                "which would apply to turns that do not record it. Start it without"
            )

    def record_remedies(self) -> dict[Recordable, str | None]:
        remedies: dict[Recordable, str | None] = {
            "routed_experts": None if self.enable_return_routed_experts else NO_EXPERTS,
            "sampling_mask": None if self.sampling_mask_max_tokens else NO_MASKS,
        }
        if self.sampling_mask_max_tokens and self.speculative_algorithm:
            # Only some of these algorithms give masks.
            del remedies["sampling_mask"]
        return remedies

    def image_remedy(self) -> str | None:
        if self.skip_tokenizer_init:
            return f"Start SGLang with {TOKEN_SPACE_FLAG}, and without --skip-tokenizer-init"
        if not self.enable_token_space_processor:
            return f"It would tokenize their prompts anew. Start SGLang 1.0 or later with {TOKEN_SPACE_FLAG}"
        return None

    def context_length(self, models_own: int | None) -> int | None:
        # Unlike the model's own limit, this one counts the size of the KV cache.
        schedulers = self.max_req_input_len and self.max_req_input_len + INPUT_MARGIN
        if models_own is None:
            return schedulers and schedulers - self._draft_tokens
        return min(schedulers or models_own, models_own - self._draft_tokens)

    @property
    def _draft_tokens(self) -> int:
        """EAGLE counts these as part of each prompt. Only from 1.0 are they off `max_req_input_len`."""
        if self.speculative_algorithm not in EAGLES:
            return 0
        tree = (self.speculative_eagle_topk or 0) * (self.speculative_num_steps or 0)
        return max(tree, self.speculative_num_draft_tokens or 0)


def read_settings(status: int, reply: bytes) -> Settings | None:
    """None where the worker has no such route. Settings that cannot be read may hide a refused flag."""
    if (fields := parse(status, reply, dict[str, Any])) is None:
        return None
    try:
        return msgspec.convert(fields, Settings)
    except msgspec.ValidationError as error:
        raise Unfit(f"gives settings that the gateway cannot read ({error})") from None
