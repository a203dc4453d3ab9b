"""vLLM's route for ids in and ids out."""

import re
from collections.abc import Sequence
from hashlib import sha256
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.json import Decoder

from client_sdk.columns import LOGPROBS
from client_sdk.records import VersionSpan
from gateway_service.core.images import ImageFile
from gateway_service.core.tokens import TOP_LOGPROBS, SampledTokens
from gateway_service.engines.base import (
    Generation,
    Logprob,
    Output,
    TokenId,
    sampling_values,
    splice,
    with_images,
)
from gateway_service.engines.failures import refusal
from gateway_service.errors import EngineFault, UnknownAdapter

_IMPOSSIBLE = -9999
_OWN_ID = re.compile(r"[0-9a-f]{16,32}")
_VALID_SALT = re.compile(r"[^@/\\\0]{1,128}")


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
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _Error(Struct):
    message: str
    code: int = 500


class _Event(Struct):
    request_id: str | None = None
    model: str | None = None
    choices: list[_Choice] = []
    usage: _Usage | None = None
    prompt_logprobs: list[dict[int, _Candidate] | None] | None = None
    error: _Error | None = None
    prompt_token_ids: list[int] | None = None


_EVENT = Decoder(_Event)


class VllmOutput(Output):
    def read(self, event: bytes | memoryview) -> None:
        parsed = _EVENT.decode(event)
        if parsed.error:
            raise refusal(parsed.error.code, parsed.error.message)
        self._check_origin(parsed)
        for choice in parsed.choices:
            if self.reason:
                raise EngineFault("The engine went on after the end of its answer.")
            self._add(choice)
            if choice.finish_reason:
                self._end(choice)
        if parsed.usage:
            self._count(parsed.usage)

    def close(self) -> None:
        """Up to 0.30, vLLM sends no event for an abort."""
        self.reason = self.reason or "abort"

    def _check_origin(self, event: _Event) -> None:
        # The whole replies of 0.23 have a new id in place of the request's, and no usage.
        is_anonymous = not (self.generation.stream or event.usage) and _OWN_ID.fullmatch(
            event.request_id or ""
        )
        self.confirm(
            request_id=None if is_anonymous else event.request_id,
            prompt_tokens=event.usage.prompt_tokens if event.usage else None,
        )
        if (adapter := self.generation.adapter) is not None and event.model not in (None, adapter):
            raise UnknownAdapter(adapter, "It answered from another model")

    def _count(self, usage: _Usage) -> None:
        if usage.completion_tokens not in (None, sent := len(self.tokens)):
            raise EngineFault(f"The engine counts {usage.completion_tokens} sampled tokens, and sent {sent}.")
        if usage.prompt_tokens_details:
            self.cached_tokens = usage.prompt_tokens_details.cached_tokens or 0

    def _add(self, choice: _Choice) -> None:
        scored = (choice.logprobs and choice.logprobs.content) or []
        columns: dict[str, list[Any]] = {LOGPROBS.name: [one.logprob for one in scored]}
        if self.top_logprobs:
            columns[TOP_LOGPROBS] = list(map(self._top, scored))
        self.extend(SampledTokens(choice.token_ids or [], columns), [one.id for one in scored])

    def _top(self, sampled: _Sampled) -> list[tuple[int, float]]:
        # The sampled token is listed first, whatever its rank, and tokens that were cut fill the list up.
        possible = (other for other in sampled.top_logprobs if other.logprob > _IMPOSSIBLE)
        ranked = sorted(possible, key=lambda other: -other.logprob)
        return [(other.id, other.logprob) for other in ranked[: self.top_logprobs]]

    def _end(self, choice: _Choice) -> None:
        self.versions = choice.weight_versions or []
        match choice.finish_reason:
            case "stop":
                self.reason = "stop_string" if self._met_stop_string(choice) else "stop_token"
            case "length":
                self.reason = "length"
            case "abort":
                self.reason = "abort"
            case _:
                raise EngineFault("The engine's finish reason does not fit its tokens.")

    def _met_stop_string(self, choice: _Choice) -> bool:
        if choice.stop_reason is not None:
            return isinstance(choice.stop_reason, str)
        # Up to 0.30, vLLM does not say what it stopped at.
        return bool(self.generation.sampling.stop) and set(self.tokens.ids[-1:]).isdisjoint(
            self.generation.stop_ids
        )


class Vllm:
    path = "/inference/v1/generate"
    image_advice = "Start vLLM 0.32 or later, with images allowed by --limit-mm-per-prompt"
    paints_background = True

    def request(self, generation: Generation, request_id: str) -> bytes:
        sampling = sampling_values(generation.sampling)
        sampling |= {"stop_token_ids": list(generation.stop_ids), "logprobs": generation.top_logprobs}
        # A watermark bends the choice of tokens, and their logprobs do not show it.
        sampling["watermarking"] = False
        if generation.engine_interval > 1:
            sampling["stream_interval"] = generation.engine_interval
        if generation.sampling.seed is not None:
            # Each request starts its random numbers afresh, so a resumed one would draw the same again.
            sampling["seed"] += generation.sampled_before
        if generation.json_schema is not None:
            sampling["structured_outputs"] = {"json": generation.json_schema}
        body = {"request_id": request_id, "sampling_params": sampling, "stream": generation.stream}
        if generation.stream:
            body["stream_options"] = {"include_usage": True}
        if generation.adapter is not None:
            body["model"] = generation.adapter
        if salt := _cache_salt(generation, request_id):
            body["cache_salt"] = salt
        request = splice(b"token_ids", generation.prompt, body)
        return _with_images(request, generation.images.files) if generation.images else request

    def output(self, generation: Generation, request_id: str) -> Output:
        return VllmOutput(generation, request_id)

    def expansion_request(self, ids: Sequence[int], file: ImageFile) -> bytes:
        body = {"token_ids": ids, "sampling_params": {"max_tokens": 1}, "return_token_ids": True}
        return _with_images(msgspec.json.encode(body), [file])

    def expanded_ids(self, reply: bytes) -> list[int] | None:
        return _EVENT.decode(reply).prompt_token_ids

    def score_request(self, ids: Sequence[int], start: int) -> bytes:
        sampling = {"max_tokens": 1, "temperature": 0, "prompt_logprobs": 0}
        return msgspec.json.encode({"token_ids": list(ids), "sampling_params": sampling})

    def scores(self, reply: bytes, ids: Sequence[int], start: int) -> list[float]:
        entries = _EVENT.decode(reply).prompt_logprobs or []
        pairs = zip(entries[start:], ids[start:], strict=False)
        return [entry[token].logprob for entry, token in pairs if entry and token in entry]


def _with_images(request: bytes, files: Sequence[ImageFile]) -> bytes:
    return with_images(request, b"content_parts", files, b'{"type":"image_url","url":%b}')


def _cache_salt(generation: Generation, request_id: str) -> str | None:
    salt = generation.cache_salt
    if not salt and generation.adapter is not None:
        # vLLM keeps an adapter's cached prefixes when new weights are loaded under its name.
        salt = generation.session_id or request_id
    if salt and not _VALID_SALT.fullmatch(salt):
        return sha256(salt.encode()).hexdigest()
    return salt
