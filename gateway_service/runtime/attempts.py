"""One request of an agent: which session it claims, and how far it has got."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from hmac import compare_digest
from secrets import token_hex
from typing import Any, Literal

import msgspec
from msgspec import Struct

from client_sdk.records import SessionOptions
from gateway_service.core.conversation import DIGEST_BYTES, TurnRequest
from gateway_service.errors import GatewayError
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


@dataclass
class Hold:
    """What has held a request up, and for how long."""

    cause: str = ""
    seconds: float = 0.0
    reviewed_at: float = 0.0
    recorded: tuple[str, bytes] | None = None
    """The cause and the request of its incident, while it has one."""

    @cached_property
    def key(self) -> str:
        return f"held:{token_hex(8)}"


@dataclass(eq=False)
class Attempt:
    claim: Claim
    began_at: float = field(default_factory=time.time)
    stage: Literal["under way", "committing", "stored"] = "under way"
    hold: Hold = field(default_factory=Hold)
    store_wait_began: float | None = None
    called_off: asyncio.Future[GatewayError] = field(default_factory=asyncio.Future)
    # The rest is filled in as it becomes known.
    known_turns: int | None = None
    request: bytes = b""
    outline: Outline | None = None
    """In place of `request`, where the session could not be opened."""
    agent: str | None = None
    turn_id: str = ""

    @contextmanager
    def waiting_for_store(self) -> Iterator[None]:
        self.store_wait_began = time.monotonic()
        try:
            yield
        finally:
            self.store_wait_began = None
