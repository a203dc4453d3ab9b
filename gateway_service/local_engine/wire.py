"""The bodies of SGLang's routes, as far as the embedded engine honours them."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from client_sdk.records import Penalty, StopString


class SamplingParams(Struct, frozen=True, forbid_unknown_fields=True):
    max_new_tokens: Annotated[int, Meta(ge=0)] = 128
    temperature: Annotated[float, Meta(ge=0, le=100)] = 1.0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    top_k: Annotated[int, Meta(ge=-1, le=2**30)] = -1
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    repetition_penalty: Annotated[float, Meta(gt=0, le=2)] = 1.0
    stop: Annotated[list[StopString], Meta(max_length=32)] = []
    stop_token_ids: list[int] = []
    ignore_eos: bool = False
    logit_bias: dict[int, Annotated[float, Meta(ge=-100, le=100)]] = {}
    sampling_seed: int | None = None
    json_schema: str | None = None


class GenerateRequest(Struct):
    input_ids: Annotated[list[int], Meta(min_length=1)]
    sampling_params: SamplingParams = SamplingParams()
    stream: bool = False
    top_logprobs_num: Annotated[int, Meta(ge=0, le=128)] = 0
    logprob_start_len: Annotated[int, Meta(ge=-1)] = -1
    cache_salt: str | None = None
    lora_path: str | None = None
    """An adapter's name, in spite of its own."""
    image_data: list[str] | str | None = None
    """A base64 data URL for each image's one placeholder in `input_ids`."""
    return_prompt_token_ids: bool = False


class TokenizeRequest(Struct):
    prompt: str
    add_special_tokens: bool = True


class DetokenizeRequest(Struct):
    tokens: list[Annotated[int, Meta(ge=0, le=2**31 - 1)]]
    skip_special_tokens: bool = True


class PauseRequest(Struct):
    mode: Literal["abort", "in_place", "retract"] = "abort"


class VersionRequest(Struct):
    new_version: str
    abort_all_requests: bool = True


class UnloadAdapterRequest(Struct):
    lora_name: Annotated[str, Meta(min_length=1)]


class LoadAdapterRequest(UnloadAdapterRequest):
    lora_path: Annotated[str, Meta(min_length=1)]


class WeightsRequest(Struct):
    model_path: str
    weight_version: str | None = None
    abort_all_requests: bool = False
