"""vLLM's route for ids in and ids out."""

from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.json import Decoder

from client_sdk.columns import LOGPROBS
from client_sdk.records import VersionSpan
from gateway_service.core.tokens import TOP_LOGPROBS, SampledTokens
from gateway_service.engines.base import Generation, Logprob, Output, TokenId, sampling_values, splice
from gateway_service.engines.failures import refusal
from gateway_service.errors import EngineFault


class _Candidate(Struct):
    logprob: float
    token_id: int | None = None
    token: str = ""

    @property
    def id(self) -> int:
        """Older versions write the id as text, `token_id:N`."""
        return int(self.token.removeprefix("token_id:")) if self.token_id is None else self.token_id


class _Sampled(_Candidate):
    logprob: Logprob
    top_logprobs: list[_Candidate] = []


class _Logprobs(Struct):
    content: list[_Sampled] | None = None


class _Choice(Struct):
    token_ids: list[TokenId] | None = None
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    weight_versions: list[VersionSpan] | None = None


class _PromptDetails(Struct):
    cached_tokens: int | None = None


class _Usage(Struct):
    prompt_tokens_details: _PromptDetails | None = None


class _Error(Struct):
    message: str
    code: int = 500


class _Event(Struct):
    choices: list[_Choice] = []
    usage: _Usage | None = None
    prompt_logprobs: list[dict[int, _Candidate] | None] | None = None
    error: _Error | None = None


_EVENT = Decoder(_Event)


class VllmOutput(Output):
    def read(self, event: bytes) -> None:
        parsed = _EVENT.decode(event)
        if parsed.error:
            raise refusal(parsed.error.code, parsed.error.message)
        if parsed.usage and parsed.usage.prompt_tokens_details:
            self.cached_tokens = parsed.usage.prompt_tokens_details.cached_tokens or 0
        for choice in parsed.choices:
            self._add(choice)
            if choice.finish_reason:
                self._end(choice)

    def _add(self, choice: _Choice) -> None:
        scored = (choice.logprobs and choice.logprobs.content) or []
        columns: dict[str, list[Any]] = {LOGPROBS.name: [one.logprob for one in scored]}
        if self.top_logprobs:
            columns[TOP_LOGPROBS] = list(map(self._top, scored))
        self.extend(SampledTokens(choice.token_ids or [], columns), [one.id for one in scored])

    def _top(self, sampled: _Sampled) -> list[tuple[int, float]]:
        # The sampled token is listed first, whatever its rank.
        ranked = sorted(sampled.top_logprobs, key=lambda other: -other.logprob)
        return [(other.id, other.logprob) for other in ranked[: self.top_logprobs]]

    def _end(self, choice: _Choice) -> None:
        self.versions = choice.weight_versions or []
        match choice.finish_reason:
            case "stop":
                self.reason = "stop_string" if isinstance(choice.stop_reason, str) else "stop_token"
            case "length":
                self.reason = "length"
            case "abort":
                self.reason = "abort"
            case _:
                raise EngineFault("The engine's finish reason does not fit its tokens.")


class Vllm:
    path = "/inference/v1/generate"

    def request(self, generation: Generation, request_id: str) -> bytes:
        sampling = sampling_values(generation.sampling)
        sampling |= {"stop_token_ids": list(generation.stop_ids), "logprobs": generation.top_logprobs}
        if generation.json_schema is not None:
            sampling["structured_outputs"] = {"json": generation.json_schema}
        body = {"request_id": request_id, "sampling_params": sampling, "stream": generation.stream}
        if generation.stream:
            body["stream_options"] = {"include_usage": True}
        if generation.cache_salt:
            body["cache_salt"] = generation.cache_salt
        return splice(b"token_ids", generation.prompt, body)

    def output(self, generation: Generation, request_id: str) -> Output:
        return VllmOutput(generation, request_id)

    def score_request(self, ids: Sequence[int], start: int) -> bytes:
        sampling = {"max_tokens": 1, "temperature": 0, "prompt_logprobs": 0}
        return msgspec.json.encode({"token_ids": list(ids), "sampling_params": sampling})

    def scores(self, reply: bytes, ids: Sequence[int], start: int) -> list[float]:
        entries = _EVENT.decode(reply).prompt_logprobs or []
        pairs = zip(entries[start:], ids[start:], strict=False)
        return [entry[token].logprob for entry, token in pairs if entry and token in entry]
