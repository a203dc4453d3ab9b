"""The top level of a request, where each parameter is honoured, ignored on purpose, or refused by name."""

from codecs import BOM_UTF8
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Generic, TypeVar, cast

from msgspec import Meta, Raw, Struct, defstruct

from client_sdk.records import Count, Sampling
from gateway_service.core.decoding import convert, decode, limit_depth
from gateway_service.errors import InvalidRequest

MAX_MESSAGES = 20_000

NULL = Raw(b"null")
Messages = Annotated[list[Raw], Meta(min_length=1, max_length=MAX_MESSAGES)]
TopLogprobs = Annotated[int, Meta(ge=0, le=20)]


def refusal(path: str, problem: str) -> InvalidRequest:
    return InvalidRequest(f"`{path}`: {problem}", path)


def free_form(value: dict[str, Any], path: str) -> dict[str, Any]:
    limit_depth(value, path)
    return value


class Body(Struct, kw_only=True, forbid_unknown_fields=True):
    """What every protocol takes. Those that lack one of these get it through the client's `extra_body`."""

    model: Annotated[str, Meta(max_length=256)] = ""
    stream: bool | None = None
    tools: Raw = NULL
    chat_template_kwargs: dict[str, Any] | None = None
    n: Count | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    seed: int | None = None

    def template_kwargs(self) -> dict[str, Any]:
        return free_form(self.chat_template_kwargs or {}, "chat_template_kwargs")

    def sampling(self, max_tokens: int | None, stop: Iterable[str] | None = None) -> Sampling:
        values = {name: getattr(self, name, None) for name in Sampling.__struct_fields__}
        return convert(values | {"max_tokens": max_tokens, "stop": tuple(stop or ()) or None}, Sampling)


B = TypeVar("B", bound=Body)


class Parameters(Generic[B]):
    """The fields of `honoured`, names that are `ignored`, and names that are `refused` with a reason."""

    def __init__(self, honoured: type[B], *, ignored: Iterable[str], refused: Mapping[str, str]) -> None:
        self.ignored = tuple(ignored)
        self.refused = refused
        others = [(name, Raw, NULL) for name in (*self.ignored, *refused)]
        self._shape = cast(type[B], defstruct(honoured.__name__, others, bases=(honoured,), kw_only=True))

    def decode(self, data: bytes) -> B:
        body = decode(data.removeprefix(BOM_UTF8), self._shape)
        if body.n not in (None, 1):
            raise refusal("n", "only 1 is supported. Send the request once for each reply.")
        for name, advice in self.refused.items():
            if getattr(body, name) not in _OFF:
                raise refusal(name, f"not supported. {advice}")
        return body


_OFF = (NULL, Raw(b"false"), Raw(b"[]"))
