"""What an agent asks for and what a turn tells it, in no protocol's shape."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from hashlib import blake2b
from typing import Any, Literal

import msgspec
from msgspec import Struct

from client_sdk.records import FinishReason, Sampling
from gateway_service.core.notes import Note
from gateway_service.errors import InvalidRequest

Role = Literal["system", "user", "assistant", "tool"]

DIGEST_BYTES = 16


def digest(value: object) -> bytes:
    return blake2b(msgspec.json.encode(value, order="sorted"), digest_size=DIGEST_BYTES).digest()


def join_text(parts: Iterable[str], role: Role) -> str:
    """A reply's parts are cuts of one text. Anybody else's are separate texts, a line each."""
    return ("" if role == "assistant" else "\n").join(filter(None, parts))


class ToolCall(Struct, frozen=True, omit_defaults=True):
    id: str
    name: str
    arguments: str
    """JSON text, unless an agent echoes something else."""
    own_id: str = ""
    """The id that the model wrote, which it is shown in place of `id`. No agent sees or sends it."""

    def parsed_arguments(self) -> Any:
        """The arguments' value, or their text where that is not JSON."""
        try:
            return msgspec.json.decode(self.arguments)
        except (msgspec.DecodeError, RecursionError):
            return self.arguments


class Text(Struct, frozen=True, tag="text"):
    text: str


class Image(Struct, frozen=True, tag="image"):
    """Without its bytes, so that a message stays small. Earlier releases fail to decode a turn with one."""

    digest: str
    media_type: str
    width: int
    height: int


Part = Text | Image


class Message(Struct, frozen=True, omit_defaults=True, dict=True):
    role: Role
    content: str | tuple[Part, ...] = ""
    """Text alone is always a `str`, since stored turns and digests rest on that."""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""
    name: str = ""

    @property
    def text(self) -> str:
        if isinstance(self.content, str):
            return self.content
        return join_text([part.text for part in self.content if isinstance(part, Text)], self.role)

    @property
    def images(self) -> list[Image]:
        if isinstance(self.content, str):
            return []
        return [part for part in self.content if isinstance(part, Image)]

    def text_with(self, spell: Callable[[Image], str]) -> str:
        """Its text, with words in the place of each image."""
        if isinstance(self.content, str):
            return self.content
        return "".join(part.text if isinstance(part, Text) else spell(part) for part in self.content)

    @cached_property
    def digest(self) -> bytes:
        """Equal for two spellings of one message. Reasoning does not count: agents drop it at will."""
        calls = [(call.id, call.name, call.parsed_arguments()) for call in self.tool_calls]
        return digest((self.role, self.content, calls, self.tool_call_id, self.name))


class Tools(Struct, frozen=True, dict=True):
    """Each schema is `{"type": "function", "function": {"name", "description", "parameters"}}`."""

    schemas: Sequence[dict[str, Any]] = ()

    @cached_property
    def digest(self) -> bytes:
        return digest(self.schemas)

    @cached_property
    def by_name(self) -> dict[str, dict[str, Any]]:
        return {schema["function"]["name"]: schema["function"] for schema in self.schemas}

    @cached_property
    def words(self) -> frozenset[str]:
        """The names of the tools and of their parameters."""
        schemas = (function.get("parameters") for function in self.by_name.values())
        properties = (schema.get("properties") for schema in schemas if isinstance(schema, dict))
        return frozenset(self.by_name).union(*(keys for keys in properties if isinstance(keys, dict)))


NO_TOOLS = Tools()


class Conversation(Struct, frozen=True, kw_only=True):
    """Everything that decides the prompt."""

    messages: Sequence[Message]
    tools: Tools = NO_TOOLS
    template_kwargs: dict[str, Any] = {}
    date: float = 0.0
    """Unix time, for templates that print the date. The turn sets it to the session's creation."""
    prefill: str = ""
    """Text that the reply starts with. It is not among `messages`."""
    tool_choice: Literal["auto", "none", "required"] = "auto"
    forced_tool: str | None = None
    """With `required`, the one tool that must be called."""
    parallel_calls: bool = True
    json_schema: dict[str, Any] | None = None
    """What the reply's text must conform to."""


class TurnRequest(Struct, frozen=True, kw_only=True):
    id: str
    """The id that the agent gets for the reply. It is unique, and names the turn."""
    model: str = ""
    conversation: Conversation
    sampling: Sampling = Sampling()
    stream: bool = False
    top_logprobs: int | None = None
    """How many alternatives to report for each token; `None` reports no logprobs at all."""
    notes: tuple[Note, ...] = ()
    """Each way in which the protocol changed what the agent sent."""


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
    malformed: bool = False
    """A call came back as raw text."""
    stop_string: str | None = None
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    logprobs: Sequence[TokenLogprob] | None = None


Event = Started | Delta | Reply
"""A turn tells its protocol `Started`, then any number of `Delta`s, then `Reply`."""


def check_logit_bias(sampling: Sampling, vocab_size: int) -> None:
    """An id outside the vocabulary would kill the engine."""
    for token_id in sampling.logit_bias or ():
        if not 0 <= token_id < vocab_size:
            raise InvalidRequest(
                f"`logit_bias`: {token_id} is not an id from 0 to {vocab_size - 1}", "logit_bias"
            )
