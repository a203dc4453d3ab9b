"""Ids in, ids out: what the gateway asks of an engine."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

from msgspec import Struct

from client_sdk.records import Sampling, VersionSpan

WorkerState = Literal["ready", "paused", "silent", "down", "unfit"]
StopReason = Literal["stop_token", "stop_string", "length"]


class Generation(Struct, frozen=True, kw_only=True):
    prompt: Sequence[bytes]
    """The prompt's ids as ready JSON, in parts such as `b"1,22,3"`, none of them empty."""
    sampling: Sampling
    """Every value is set, except perhaps `stop`, `logit_bias` and `seed`."""
    stop_ids: Sequence[int]
    json_schema: dict[str, Any] | None = None
    top_logprobs: int = 0
    stream: bool = False
    session_id: str = ""
    cache_salt: str | None = None
    resume: bool = True
    """Whether to go on after an abort that we did not ask for, or to fail."""
    worker: str | None = None
    """The worker that has the session's prefix in its cache."""
    decode: Callable[[list[int]], str] | None = None
    """Ids to text. With stop strings, a generation cannot be resumed without it."""


class Finish(Struct, frozen=True, kw_only=True):
    reason: StopReason
    weight_versions: list[VersionSpan]
    """Offsets are within all the ids of the generation."""
    cached_tokens: int = 0
    resumed_tokens: int = 0
    worker: str = ""


class Chunk(Struct, frozen=True):
    """Newly sampled ids, each with its logprob. The last chunk of a generation has a `finish`."""

    ids: list[int]
    logprobs: list[float]
    alternatives: Sequence[Sequence[tuple[int, float]]] = ()
    finish: Finish | None = None


class EngineInfo(Struct, frozen=True, kw_only=True):
    model: str | None
    """Where the engine loaded its tokenizer from. A router may not say."""
    context_length: int | None


class WorkerStatus(Struct, frozen=True, kw_only=True):
    url: str
    healthy: bool
    state: WorkerState
    in_flight: int
    """Of this process alone."""
    context_length: int | None
    weight_version: str | None
    """Of the last token that it gave this process."""
    problem: str | None
