"""What differs from one kind of engine to the next, and what they share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Protocol

import msgspec
from msgspec import Meta

from client_sdk.records import Sampling, VersionSpan
from gateway_service.engines.base import Generation, StopReason
from gateway_service.errors import EngineFault

TokenId = Annotated[int, Meta(ge=0, le=2**31 - 1)]
# vLLM writes -9999 for NaN, and rounding can leave a certain token just above 0.
Logprob = Annotated[float, Meta(gt=-9999, le=1e-3)]


class Output(ABC):
    """What one request to an engine has answered so far."""

    def __init__(self, top_logprobs: int) -> None:
        self.top_logprobs = top_logprobs
        self.ids: list[int] = []
        self.logprobs: list[float] = []
        self.alternatives: list[list[tuple[int, float]]] = []
        self.versions: list[VersionSpan] = []
        self.cached_tokens = 0
        self.reason: StopReason | Literal["abort"] | None = None

    @abstractmethod
    def read(self, event: bytes) -> None:
        """Takes a whole reply, or one event of a stream."""

    def extend(self, ids: list[int], scored_ids: list[int], logprobs: list[float]) -> None:
        if ids != scored_ids:
            raise EngineFault("The engine's logprobs are not those of the tokens that it sampled.")
        self.ids += ids
        self.logprobs += logprobs


class Dialect(Protocol):
    path: str
    ready_path: str

    def request(self, generation: Generation) -> bytes: ...

    def output(self, top_logprobs: int) -> Output: ...

    def score_request(self, ids: Sequence[int], start: int) -> bytes: ...

    def scores(self, reply: bytes, ids: Sequence[int], start: int) -> list[float]: ...


def splice(key: bytes, prompt: Sequence[bytes], rest: dict[str, Any]) -> bytes:
    """A JSON object with the prompt's ready parts under `key`, copied once."""
    parts = list(prompt)
    parts[0] = b'{"%b":[%b' % (key, parts[0])
    parts[-1] += b"]"
    parts.append(msgspec.json.encode(rest)[1:])
    return b",".join(parts)


def sampling_values(sampling: Sampling, **names: str) -> dict[str, Any]:
    """The values that are set, under the engine's `names` where those differ from ours."""
    values = msgspec.structs.asdict(sampling) | {"top_k": sampling.top_k or -1}
    return {names.get(name, name): value for name, value in values.items() if value not in (None, (), {})}
