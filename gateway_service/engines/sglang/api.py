"""SGLang's native route, which the embedded engine serves too."""

import secrets
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

import msgspec
from msgspec import Raw, Struct
from msgspec.json import Decoder

from client_sdk.columns import LOGPROBS, SAMPLING_MASK
from client_sdk.records import VersionSpan
from gateway_service.core.images import ImageFile
from gateway_service.core.tokens import TOP_LOGPROBS, UNCUT_LOGPROBS, SampledTokens
from gateway_service.engines.base import (
    Generation,
    Logprob,
    Output,
    TokenId,
    sampling_values,
    splice,
    with_images,
)
from gateway_service.engines.failures import Interrupted, message_in, refusal
from gateway_service.engines.sglang.settings import NO_MASKS, TOKEN_SPACE_FLAG
from gateway_service.errors import Breakdown, EngineFault

T = TypeVar("T")
_EMPTY = Raw(b"[]")
_NULL = Raw(b"null")


class _FinishReason(Struct):
    type: str
    matched: int | str | None = None
    message: str | None = None
    status_code: int | None = None


class _MetaInfo(Struct, gc=False):
    id: str | None = None
    prompt_tokens: int | None = None
    completion_tokens: int = 0
    finish_reason: _FinishReason | None = None
    output_token_logprobs: Raw = _EMPTY
    output_top_logprobs: Raw = _EMPTY
    input_token_logprobs: Raw = _EMPTY
    output_token_sampling_mask: Raw = _EMPTY
    output_token_sampling_logprobs: Raw = _EMPTY
    routed_experts: Raw = _NULL
    cached_tokens: int | None = None
    weight_version: str | None = None
    weight_versions: list[VersionSpan] | None = None

    @property
    def is_abort_in_queue(self) -> bool:
        finish = self.finish_reason
        return finish is not None and finish.type == "abort" and self.prompt_tokens is None


class _Event(Struct, gc=False):
    output_ids: Raw = _EMPTY
    meta_info: _MetaInfo | None = None
    error: Any = None
    prompt_token_ids: list[int] | None = None


_EVENT = Decoder(_Event)
_IDS = Decoder(list[TokenId])
_LOGPROBS = Decoder(list[tuple[Logprob, int, Any]])
_TOP_LOGPROBS = Decoder(list[list[tuple[float | None, int, Any]]])
_MASKS = Decoder(list[list[TokenId]])
_LOGPROBS_IN_MASKS = Decoder(list[Logprob])
_INPUT_LOGPROBS = Decoder(list[tuple[float | None, int, Any]])


class _Array(Generic[T]):
    """One array of a stream's events, which either repeat its earlier items or hold only new ones."""

    def __init__(self, decoder: Decoder[list[T]]) -> None:
        self._decode = decoder.decode
        self._opening = b"?"
        self._items: list[T] = []
        self.length = 0
        """Of the array in the last event."""

    def news(self, raw: Raw, total: int) -> list[T] | None:
        """The items that make `total` of those known so far. None where the array does not hold them."""
        text, known = bytes(raw), len(self._items)
        # Only an array that held every item so far can be the opening of the next.
        if self.length == known and text.startswith(self._opening):
            items = self._decode(b"[" + text[len(self._opening) :])
            if known + len(items) == total:
                return self._take(items, text, total)
        items = self._decode(text)
        if known + len(items) == total:
            return self._take(items, text, len(items))
        if len(items) == total and items[:known] == self._items:
            return self._take(items[known:], text, total)
        return None

    def _take(self, news: list[T], text: bytes, length: int) -> list[T]:
        self._opening, self.length = text[:-1] + b",", length
        self._items += news
        return news


class SGLangOutput(Output):
    def __init__(self, generation: Generation, request_id: str, *, is_gathered: bool) -> None:
        super().__init__(generation, request_id)
        self._is_gathered = is_gathered
        self._ids, self._logprobs, self._top = _Array(_IDS), _Array(_LOGPROBS), _Array(_TOP_LOGPROBS)
        self._masks, self._logprobs_in_masks = _Array(_MASKS), _Array(_LOGPROBS_IN_MASKS)

    def read(self, event: bytes | memoryview) -> None:
        parsed = _EVENT.decode(event)
        if (meta := parsed.meta_info) is None:
            raise refusal(_status_of(parsed.error), message_in(bytes(event)))
        finish = meta.finish_reason
        if finish and finish.status_code:
            raise refusal(finish.status_code, finish.message or "")
        self.confirm(request_id=meta.id, prompt_tokens=meta.prompt_tokens)
        self._add(parsed.output_ids, meta)
        if finish:
            self._end(finish, meta)

    def _add(self, raw_ids: Raw, meta: _MetaInfo) -> None:
        known, total = len(self.tokens), meta.completion_tokens
        ids = self._ids.news(raw_ids, total)
        scored = self._logprobs.news(meta.output_token_logprobs, total)
        if ids is None or scored is None or self._logprobs.length not in (self._ids.length, total):
            if meta.is_abort_in_queue:
                # It repeats the last id, and may have swallowed the event before it. Those are sampled anew.
                return
            raise EngineFault("The engine's counts of tokens and of logprobs do not agree.")
        if not ids:
            return
        columns: dict[str, list[Any]] = {LOGPROBS.name: [entry[0] for entry in scored]}
        if self.top_logprobs:
            columns[TOP_LOGPROBS] = [
                [(token, value) for value, token, _ in top if value is not None]
                for top in self._top.news(meta.output_top_logprobs, total) or []
            ]
        if self.generation.sampling_mask:
            masks = self._masks.news(meta.output_token_sampling_mask, total)
            within = self._logprobs_in_masks.news(meta.output_token_sampling_logprobs, total)
            if masks is None or within is None:
                if meta.is_abort_in_queue:
                    return
                raise EngineFault(f"The engine did not give each token's sampling mask. {NO_MASKS}.")
            uncut = columns[LOGPROBS.name]
            columns |= {SAMPLING_MASK.name: masks, LOGPROBS.name: within, UNCUT_LOGPROBS: uncut}
        self.extend(SampledTokens(ids, columns), [entry[1] for entry in scored])
        if meta.weight_version is not None:
            self._label(meta.weight_version, known, total)

    def _label(self, version: str, start: int, end: int) -> None:
        """The engine's own spans come with the last event, which a crash takes away."""
        if self.versions and self.versions[-1].version == version:
            start = self.versions.pop().start
        elif self.versions and self._is_gathered and end - start > 1:
            # The weights changed somewhere among this event's tokens.
            start = end
        self.versions.append(VersionSpan(version, start, end))

    def _end(self, finish: _FinishReason, meta: _MetaInfo) -> None:
        self.versions = meta.weight_versions or self.versions
        self.cached_tokens = meta.cached_tokens or 0
        experts = None if meta.routed_experts == _NULL else memoryview(meta.routed_experts)[1:-1]
        match finish.type, finish.matched:
            case "stop", "NaN happened":
                raise Breakdown("The engine's sampling broke down: it met a NaN.")
            case "stop", str():
                self.end("stop_string", experts)
            case "stop", token if self.tokens.ids[-1:] == [token]:
                self.end("stop_token", experts)
            case "length", _:
                self.end("length", experts)
            case "abort", _:
                self.end("abort", experts)
            case _:
                raise EngineFault("The engine's finish reason does not fit its tokens.")


def _status_of(error: Any) -> int:
    """Versions 0.5 give no code in a stream, where they report only what they refuse."""
    status = error.get("code", 400) if isinstance(error, dict) else None
    return status if isinstance(status, int) else 500


class SGLang:
    path = "/generate"
    image_advice = f"Start SGLang 1.0 or later with {TOKEN_SPACE_FLAG}, on a model that the flag covers"
    paints_background = False

    def __init__(self, *, needs_seeds: bool = False, may_gather: bool = False) -> None:
        self.needs_seeds = needs_seeds
        """Deterministic inference gives all requests without a seed the same one, and so equal replies."""
        self.may_gather = may_gather
        """Versions 0.5 tell only the weights at an event's end, so each token needs an event of its own."""

    def request(self, generation: Generation, request_id: str) -> bytes:
        sampling = sampling_values(generation.sampling, max_tokens="max_new_tokens", seed="sampling_seed")
        sampling["stop_token_ids"] = list(generation.stop_ids)
        if generation.json_schema is not None:
            sampling["json_schema"] = msgspec.json.encode(generation.json_schema).decode()
        if self.needs_seeds:
            sampling.setdefault("sampling_seed", secrets.randbits(31))
        if self._gathers(generation):
            sampling["stream_interval"] = generation.engine_interval
        body = {"rid": request_id, "sampling_params": sampling, "return_logprob": True}
        body["stream"] = generation.stream
        if generation.adapter is not None:
            body["lora_path"] = generation.adapter
        if generation.top_logprobs:
            body["top_logprobs_num"] = generation.top_logprobs
        if generation.experts:
            body |= {"return_routed_experts": True, "routed_experts_start_len": generation.experts.start}
        if generation.sampling_mask:
            body["return_sampling_mask"] = True
        if generation.cache_salt:
            # SGLang's router drops the first name. The second parts the prefix cache too.
            body["cache_salt"] = body["extra_key"] = generation.cache_salt
        request = splice(b"input_ids", generation.prompt, body)
        return with_images(request, b"image_data", generation.images.files) if generation.images else request

    def output(self, generation: Generation, request_id: str) -> Output:
        return SGLangOutput(generation, request_id, is_gathered=self._gathers(generation))

    def _gathers(self, generation: Generation) -> bool:
        return self.may_gather and generation.engine_interval > 1

    def expansion_request(self, ids: Sequence[int], file: ImageFile) -> bytes:
        body = {"input_ids": ids, "sampling_params": {"max_new_tokens": 0}, "return_prompt_token_ids": True}
        return with_images(msgspec.json.encode(body), b"image_data", [file])

    def expanded_ids(self, reply: bytes) -> list[int] | None:
        event = _EVENT.decode(reply)
        finish = event.meta_info.finish_reason if event.meta_info else None
        if finish and finish.status_code:
            raise refusal(finish.status_code, finish.message or "")
        if finish and finish.type == "abort" and event.prompt_token_ids is None:
            raise Interrupted("aborted a question about an image")
        return event.prompt_token_ids

    def score_request(self, ids: Sequence[int], start: int) -> bytes:
        # The first position that is asked for comes back without a logprob.
        body = {"input_ids": list(ids), "return_logprob": True, "logprob_start_len": start - 1}
        return msgspec.json.encode(body | {"sampling_params": {"max_new_tokens": 0, "temperature": 0}})

    def scores(self, reply: bytes, ids: Sequence[int], start: int) -> list[float]:
        meta = _EVENT.decode(reply).meta_info or _MetaInfo()
        entries = _INPUT_LOGPROBS.decode(meta.input_token_logprobs)[1:]
        pairs = zip(entries, ids[start:], strict=False)
        return [value for (value, token, _), asked in pairs if value is not None and token == asked]
