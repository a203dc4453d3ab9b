"""One request of an agent: which session it claims, and how far it has got."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from hmac import compare_digest
from typing import Any

import msgspec
from msgspec import Struct

from client_sdk.records import SessionOptions
from gateway_service.core.conversation import DIGEST_BYTES, TurnRequest
from gateway_service.sessions.agents import agent_of
from gateway_service.sessions.matching import request_chain
from gateway_service.sessions.turns import Header, split_digests


def holds_key(keys: Sequence[str], expected: str) -> bool:
    return any(compare_digest(key.encode(), expected.encode()) for key in keys)


class Claim(Struct, frozen=True):
    session_id: str
    keys: tuple[str, ...] | None = None
    """None where any key will do."""

    def holds_for(self, header: Header) -> bool:
        return self.keys is None or holds_key(self.keys, header.api_key)


class Outline(Struct, frozen=True):
    """Enough of a request to work out its digest later, once its session's options can be read."""

    model: str
    tools: bytes
    template_kwargs: bytes
    messages: bytes

    @classmethod
    def of(cls, request: TurnRequest) -> "Outline":
        sent = request.conversation
        messages = b"".join(message.digest for message in sent.messages)
        return cls(request.model, sent.tools.digest, msgspec.json.encode(sent.template_kwargs), messages)

    def digest(self, options: SessionOptions) -> bytes:
        kwargs = msgspec.json.decode(self.template_kwargs, type=dict[str, Any]) | options.template_kwargs
        agent = agent_of(options, self.model)
        return request_chain(self.tools, kwargs, agent, split_digests(self.messages))[-1]

    def __len__(self) -> int:
        return len(self.model) + DIGEST_BYTES + len(self.template_kwargs) + len(self.messages)


@dataclass(eq=False)
class Attempt:
    claim: Claim
    began_at: float = field(default_factory=time.time)
    known_turns: int = 0
    request: bytes | Outline = b""
    """Its digest, once that is known."""
    turn_id: str = ""
    may_be_stored: bool = False
    """From the start of its commit until its reply goes out."""
    store_wait_began: float | None = None
    recorded: set[str] = field(default_factory=set)
    """The causes for which it has an incident."""

    @contextmanager
    def waiting_for_store(self) -> Iterator[None]:
        self.store_wait_began = time.monotonic()
        try:
            yield
        finally:
            self.store_wait_began = None
