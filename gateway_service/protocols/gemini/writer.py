"""A reply as a Gemini response, or as its chunks."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct
from msgspec.json import encode

from gateway_service.core.conversation import Delta, Event, Reply, Started, TokenLogprob
from gateway_service.errors import GatewayError
from gateway_service.protocols.wire import EVENT_STREAM, finite_logprob

_STATUSES = {
    400: "INVALID_ARGUMENT",
    401: "UNAUTHENTICATED",
    404: "NOT_FOUND",
    405: "UNIMPLEMENTED",
    408: "DEADLINE_EXCEEDED",
    409: "FAILED_PRECONDITION",
    410: "FAILED_PRECONDITION",
    413: "INVALID_ARGUMENT",
    429: "RESOURCE_EXHAUSTED",
    503: "UNAVAILABLE",
}
_DETAIL = "type.googleapis.com/google.rpc."
# A chat echoes each chunk as a content, of which a request may have only so many. So chunks grow.
_CHUNK_SHARE, _FULL_CHUNK_CHARS = 1 / 8, 256
# JSON may hold these as they are, but Gemini CLI and httpx take them for the end of a line.
_LINE_ENDS = {chr(code).encode(): b"\\u%04x" % code for code in (0x85, 0x2028, 0x2029)}

Part = dict[str, Any]


class Framing(Struct, frozen=True, kw_only=True):
    """What a stream puts around its chunks."""

    media_type: bytes
    start: bytes
    chunk: bytes
    last: bytes
    failure: bytes


EVENTS = Framing(
    media_type=EVENT_STREAM,
    start=b"",
    chunk=b"data: %b\n\n",
    last=b"data: %b\n\n",
    # Google's JavaScript client takes an event with an error for an empty chunk, and fails only on bare JSON.
    failure=b"data: %(error)b\n\n%(error)b\n",
)
ARRAY = Framing(
    media_type=b"application/json", start=b"[", chunk=b"%b,\n", last=b"%b]", failure=b"%(error)b]"
)


def count_body(tokens: int) -> bytes:
    return encode({"totalTokens": tokens})


def error_body(error: GatewayError, status: int) -> bytes:
    details = [{"@type": f"{_DETAIL}ErrorInfo", "reason": error.code, "domain": "rollout-gateway"}]
    if error.retry_seconds:
        details.append({"@type": f"{_DETAIL}RetryInfo", "retryDelay": f"{error.retry_seconds}s"})
    kind = _STATUSES.get(status, "INTERNAL")
    return encode({"error": {"code": status, "message": str(error), "status": kind, "details": details}})


class GeminiWriter:
    def __init__(self, turn_id: str, model: str, framing: Framing, *, shows_thoughts: bool) -> None:
        self.stream_type = framing.media_type
        self._head = {"responseId": turn_id, "modelVersion": model}
        self._framing = framing
        self._shows_thoughts = shows_thoughts
        self._held = Delta("content", "")
        self._sent_chars = 0

    def whole(self, reply: Reply) -> bytes:
        said = reply.message
        thoughts = _parts(Delta("reasoning", said.reasoning)) if self._shows_thoughts else []
        return self._last(thoughts, Delta("content", said.text), reply)

    def event(self, event: Event) -> bytes:
        if isinstance(event, Started):
            return self._framing.start
        if isinstance(event, Delta):
            return self._delta(event) if event.field == "content" or self._shows_thoughts else b""
        thoughts = self._release() if self._held.field == "reasoning" else b""
        return thoughts + self._framing.last % self._last([], self._held, event)

    def keep_alive(self) -> bytes:
        """An empty text, since a comment or a chunk without parts breaks Google's clients."""
        return self._release() or self._framing.chunk % self._response([{"text": ""}])

    def failure(self, error: GatewayError, status: int) -> bytes:
        return self._framing.failure % {b"error": error_body(error, status)}

    def _delta(self, delta: Delta) -> bytes:
        chunks = b"" if delta.field == self._held.field else self._release()
        self._held = Delta(delta.field, self._held.text + delta.text)
        if len(self._held.text) >= min(self._sent_chars * _CHUNK_SHARE, _FULL_CHUNK_CHARS):
            chunks += self._release()
        return chunks

    def _release(self) -> bytes:
        parts = _parts(self._held)
        self._sent_chars += len(self._held.text)
        self._held = Delta(self._held.field, "")
        return self._framing.chunk % self._response(parts) if parts else b""

    def _last(self, thoughts: list[Part], text: Delta, reply: Reply) -> bytes:
        calls = [
            {"functionCall": {"id": call.id, "name": call.name, "args": call.parsed_arguments()}}
            for call in reply.message.tool_calls
        ]
        ending: Part = {"finishReason": "MAX_TOKENS" if reply.finish_reason == "length" else "STOP"}
        if reply.logprobs is not None:
            ending["logprobsResult"] = _logprobs(reply.logprobs)
        usage = {
            "promptTokenCount": reply.prompt_tokens,
            "cachedContentTokenCount": reply.cached_tokens,
            "candidatesTokenCount": reply.completion_tokens,
            "totalTokenCount": reply.prompt_tokens + reply.completion_tokens,
        }
        answer = [*_parts(text), *calls] or [{"text": ""}]
        return self._response(thoughts + answer, ending, usageMetadata=usage)

    def _response(self, parts: list[Part], ending: Part | None = None, **more: object) -> bytes:
        candidate = {"content": {"role": "model", "parts": parts}, "index": 0, **(ending or {})}
        response = encode({"candidates": [candidate], **more, **self._head})
        for line_end, escape in _LINE_ENDS.items():
            response = response.replace(line_end, escape)
        return response


def _parts(delta: Delta) -> list[Part]:
    mark = {"thought": True} if delta.field == "reasoning" else {}
    return [{"text": delta.text, **mark}] if delta.text else []


def _logprobs(tokens: Sequence[TokenLogprob]) -> dict[str, Any]:
    return {
        "chosenCandidates": list(map(_token, tokens)),
        "topCandidates": [{"candidates": list(map(_token, token.alternatives))} for token in tokens],
    }


def _token(entry: TokenLogprob) -> dict[str, Any]:
    return {"token": entry.token.decode(errors="replace"), "logProbability": finite_logprob(entry)}
