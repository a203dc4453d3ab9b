"""Ids in, ids out: what the gateway asks of an engine, and what each kind of engine provides."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Protocol

import msgspec
from msgspec import Meta, Struct

from client_sdk.columns import SAMPLING_MASK
from client_sdk.records import Sampling, VersionSpan
from gateway_service.core.images import ImageFile, PromptImages
from gateway_service.core.tokens import SampledTokens
from gateway_service.engines.experts import EXPERTS_FLAG, WantedExperts
from gateway_service.errors import EngineFault

WorkerState = Literal["ready", "paused", "silent", "failing", "down", "unfit"]
StopReason = Literal["stop_token", "stop_string", "length"]
TokenId = Annotated[int, Meta(ge=0, le=2**31 - 1)]
# vLLM writes -9999 for NaN, and rounding can leave a certain token just above 0.
Logprob = Annotated[float, Meta(gt=-9999, le=1e-3)]


class StopWatcher(Protocol):
    """Follows one reply from request to request, and knows which of its stop strings count."""

    def ends_with(self, ids: Sequence[int]) -> bool:
        """Takes the ids of one more request, and says whether a stop string has ended the reply."""

    def narrow(self, rest: "Generation") -> "Generation":
        """The next request, which may stop sooner or elsewhere than the reply does."""


class Generation(Struct, frozen=True, kw_only=True):
    prompt: Sequence[bytes]
    """The prompt's ids as ready JSON, in parts such as `b"1,22,3"`, none of them empty."""
    prompt_tokens: int
    """With the images expanded. In `prompt`, each is one placeholder."""
    images: PromptImages | None = None
    sampling: Sampling
    """Every value is set, except perhaps `stop`, `logit_bias` and `seed`."""
    stop_ids: Sequence[int]
    json_schema: dict[str, Any] | None = None
    top_logprobs: int = 0
    stream: bool = False
    stream_interval: int = 1
    """How many tokens an event of the stream may gather, after the first."""
    adapter: str | None = None
    embedding_size: int | None = None
    session_id: str = ""
    turn_id: str = ""
    cache_salt: str | None = None
    resume: bool = True
    """Whether to go on after an abort that we did not ask for, or to fail."""
    worker: str | None = None
    """The worker that has the session's prefix in its cache."""
    watcher: StopWatcher | None = None
    """Without it, any stop string ends the reply, and a reply that has stop strings cannot be resumed."""
    sampled_before: int = 0
    """How many ids at the prompt's end are the start of this reply."""
    experts: WantedExperts | None = None
    sampling_mask: bool = False
    """Whether to record each token's set. Its logprob is then the one within that set."""
    weight_version: str | None = None
    """The label of the oldest weights that may sample."""
    session_began: float = 0.0

    @property
    def engine_interval(self) -> int:
        """A removed worker loses the replies that fall silent, and one under a grammar cannot be resumed."""
        return self.stream_interval if self.stream and self.json_schema is None else 1


class Finish(Struct, frozen=True, kw_only=True):
    reason: StopReason
    weight_versions: list[VersionSpan]
    """Offsets are within all the ids of the generation."""
    cached_tokens: int = 0
    resumed_tokens: int = 0
    worker: str = ""
    experts: bytes = b""
    """All that were wanted, packed."""
    experts_recomputed: bool = False
    """Those of some sampled tokens are from a later request, which read them as its prompt."""
    waited: bool = False
    """For a worker to come back."""


class Chunk(Struct, frozen=True):
    """Newly sampled tokens. The last chunk of a generation has a `finish`."""

    tokens: SampledTokens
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
    """As it last told this process, in a probe or with a token."""
    problem: str | None


class Output(ABC):
    """What one request to an engine has answered so far."""

    def __init__(self, generation: Generation, request_id: str) -> None:
        self.generation, self.request_id = generation, request_id
        self.top_logprobs = generation.top_logprobs
        self.tokens = SampledTokens()
        self.versions: list[VersionSpan] = []
        self.cached_tokens = 0
        self.reason: StopReason | Literal["abort"] | None = None
        self.experts: bytes | None = None
        """They come with the answer's end, if at all."""
        self._sent_experts: memoryview | None = None

    @abstractmethod
    def read(self, event: bytes | memoryview) -> None:
        """Takes a whole reply, or one event of a stream."""

    def close(self) -> None:  # noqa: B027
        """The stream has ended, and was not cut."""

    def confirm(self, *, request_id: str | None = None, prompt_tokens: int | None = None) -> None:
        """Takes what the answer says of its request, where it says so. An engine may add to the id."""
        if request_id is not None and self.request_id not in request_id:
            raise EngineFault("The engine gave the answer to another request.")
        if prompt_tokens not in (None, sent := self.generation.prompt_tokens):
            raise EngineFault(f"The engine read a prompt of {prompt_tokens} tokens, and was sent {sent}.")

    def extend(self, tokens: SampledTokens, scored_ids: list[int]) -> None:
        """`scored_ids` are the ids that the engine names beside its logprobs."""
        if tokens.ids != scored_ids:
            raise EngineFault("The engine's logprobs are not those of the tokens that it sampled.")
        size, budget = self.generation.embedding_size, self.generation.sampling.max_tokens
        if size and (largest := max(tokens.ids, default=0)) >= size:
            raise EngineFault(f"The engine sampled the id {largest}, which the model does not have.")
        if budget and len(self.tokens) + len(tokens) > budget:
            raise EngineFault(f"The engine sampled more than the {budget} tokens that it was asked for.")
        if self.generation.sampling_mask and tokens.ids:
            _check_masks(tokens, size)
        self.tokens.extend(tokens)

    def end(self, reason: StopReason | Literal["abort"], experts: memoryview | None = None) -> None:
        """`experts` are in base64, and wait for `pack_experts`."""
        if (wanted := self.generation.experts) and self.tokens.ids:
            if experts is not None and (experts or reason != "abort"):
                self._sent_experts = experts
            elif reason != "abort" and wanted.count(self._all_tokens):
                raise EngineFault(f"The engine gave no routed experts. Start it with {EXPERTS_FLAG}.")
        self.reason = reason

    async def pack_experts(self) -> None:
        if self._sent_experts is not None and (wanted := self.generation.experts):
            sent, self._sent_experts = self._sent_experts, None
            self.experts = await wanted.pack(sent, self._all_tokens)

    @property
    def _all_tokens(self) -> int:
        return self.generation.prompt_tokens + len(self.tokens)


def _check_masks(tokens: SampledTokens, embedding_size: int | None) -> None:
    for token, mask in zip(tokens.ids, tokens.columns[SAMPLING_MASK.name], strict=True):
        if token not in mask:
            raise EngineFault("The engine sampled a token that is not in its sampling mask.")
        if embedding_size and max(mask) >= embedding_size:
            raise EngineFault("The engine's sampling mask has an id that the model does not have.")


class EngineApi(Protocol):
    """What differs from one kind of engine to the next."""

    path: str
    image_advice: str
    """For a worker that does not show that it keeps our ids around an image."""
    paints_background: bool
    """Behind an image's transparent pixels. The exports drop the alpha channel, and so would differ."""

    def request(self, generation: Generation, request_id: str) -> bytes: ...

    def output(self, generation: Generation, request_id: str) -> Output: ...

    def expansion_request(self, ids: Sequence[int], file: ImageFile) -> bytes: ...

    def expanded_ids(self, reply: bytes) -> list[int] | None:
        """The prompt as the engine has run it, if it tells."""

    def score_request(self, ids: Sequence[int], start: int) -> bytes: ...

    def scores(self, reply: bytes, ids: Sequence[int], start: int) -> list[float]: ...


def splice(key: bytes, prompt: Sequence[bytes], rest: dict[str, Any]) -> bytes:
    """A JSON object with the prompt's ready parts under `key`, copied once."""
    parts = list(prompt)
    parts[0] = b'{"%b":[%b' % (key, parts[0])
    parts[-1] += b"]"
    parts.append(msgspec.json.encode(rest)[1:])
    return b",".join(parts)


def with_images(body: bytes, key: bytes, files: Sequence[ImageFile], item: bytes = b"%b") -> bytes:
    """The JSON object with a list under `key`, which has an `item` around each file's data URL.

    An engine would open any other string as a URL or a path.
    """
    before, after = item.split(b"%b")
    parts: list[bytes | memoryview] = [memoryview(body)[:-1], b',"%b":[' % key]
    for file in files:
        media_type = file.image.media_type.encode()
        parts += (b'%b"data:%b;base64,' % (before, media_type), file.standard_base64(), b'"' + after, b",")
    parts[-1] = b"]}"
    return b"".join(parts)


def sampling_values(sampling: Sampling, **names: str) -> dict[str, Any]:
    """The values that are set, under the engine's `names` where those differ from ours."""
    values = msgspec.structs.asdict(sampling) | {"top_k": sampling.top_k or -1}
    return {names.get(name, name): value for name, value in values.items() if value not in (None, (), {})}
