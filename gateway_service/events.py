"""What a turn tells its protocol: `Started`, then any number of `Delta`s, then `Reply`."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from client_sdk.records import FinishReason
from gateway_service.conversation import Message


class Started(Struct, frozen=True):
    """The prompt fits, and is on its way to the engine."""

    prompt_tokens: int


class Delta(Struct, frozen=True):
    """The deltas of a streamed turn add up to its reply's `reasoning` and `content`."""

    field: Literal["reasoning", "content"]
    text: str


class TokenLogprob(Struct, frozen=True):
    token: bytes
    logprob: float
    alternatives: Sequence["TokenLogprob"] = ()


class Reply(Struct, frozen=True, kw_only=True):
    """The turn is stored. The message holds what follows any prefill."""

    message: Message
    finish_reason: FinishReason
    stop_string: str | None = None
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    logprobs: Sequence[TokenLogprob] | None = None


Event = Started | Delta | Reply
