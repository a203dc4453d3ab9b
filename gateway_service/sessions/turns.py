"""What a session stores: one header, then turns. Neither ever changes."""

from collections.abc import Sequence
from typing import ClassVar

import msgspec
from msgspec import Struct, field

from client_sdk.blobs import ImageSpan, StoredExperts
from client_sdk.records import FinishReason, Sampling, SessionOptions, VersionSpan
from gateway_service.core.conversation import DIGEST_BYTES, Message, digest
from gateway_service.core.images import added_tokens
from gateway_service.core.routing import Routing
from gateway_service.core.tokens import ID_BYTES
from gateway_service.errors import Conflict

FORMAT = 5


class Header(Struct, frozen=True, kw_only=True, omit_defaults=True):
    format: int
    api_key: str
    created_at: float
    model: str
    fingerprint: str
    """Of the tokenizer and template that the session's ids belong to."""
    tokenizer_id: str | None = None
    """Of the tokenizer alone, which is all that the ids' text depends on. Earlier releases stored none."""
    options: SessionOptions
    routing: Routing | None = None
    """Where it records routed experts. So all of its turns pack them alike."""
    takes_revisions: bool = False
    """Whether a turn may be stored as a revision of an earlier one.

    It is no `format`, since a replica that refuses a format records no incident, and the policy would pay.
    """

    @property
    def turn_id_tag(self) -> str:
        """A part of each of the session's turn ids, by which one that the store has lost is still known."""
        return digest(self.api_key).hex()[:8]


def format_for(options: SessionOptions) -> int:
    """The lowest whose readers honour all of these options."""
    if options.weight_version:
        return 5
    if options.record:
        return 4
    if options.adapter or any(agent.adapter for agent in (options.agents or {}).values()):
        return 3
    return 1 if options.agents is None and options.max_turns is None else 2


class Frame(Struct, frozen=True):
    """What a root was rendered with besides its messages, as JSON. Forks are explained with it."""

    tools: bytes
    template_kwargs: bytes


class Turn(Struct, frozen=True, kw_only=True, omit_defaults=True):
    shares_context: ClassVar[bool] = False
    id: str
    request: bytes
    """The digest of the whole conversation that was sent."""
    links: bytes = b""
    """The digests of the conversation up to each of `messages`: the requests that this one goes on from."""
    agent: str | None = None
    parent_id: str | None = None
    """The turn whose ids this one continues."""
    echoed_id: str | None = None
    """The turn whose reply the agent went on from: the parent, unless the template forced a fork."""
    echo: bytes = b""
    """The digest of the form in which the agent sent that reply back."""
    added: str = ""
    """What the agent appended to that reply."""
    frame: Frame | None = None
    messages: Sequence[Message]
    """Those that follow the parent's reply."""
    drops_last_id: bool = False
    """The parent's last sampled id is left out before `context`."""
    context: bytes
    """With one placeholder for each image, as an engine takes it."""
    reply_prefix: str = field(default="", name="opening")
    sampled: bytes
    logprobs: bytes
    columns: dict[str, bytes] = {}
    """The other columns, packed."""
    images: tuple[ImageSpan, ...] = ()
    """Those in `context`. Offsets are within the whole prompt, with its images expanded."""
    experts: StoredExperts | None = None
    """From the parent's last sampled token up to this turn's last but one."""
    stray_placeholder: bool = False
    blob_bytes: int = 0
    """Of its sampling masks, and of the blobs that no earlier turn had."""
    reply: Message
    finish_reason: FinishReason
    weight_versions: list[VersionSpan]
    sampling: Sampling
    adapter: str | None = None
    notes: tuple[str, ...] = ()
    worker: str = ""
    stop_string: str | None = None
    gets_receipt: bool = False
    """Once its reply is sent. Earlier releases wrote none."""
    began_at: float | None = None
    seconds: float | None = None
    cached_tokens: int | None = None

    def blobs(self) -> list[str]:
        return [*(image.digest for image in self.images), *(self.experts.digests if self.experts else ())]

    def requests(self) -> list[bytes]:
        return [*split_digests(self.links), self.request]

    @property
    def context_tokens(self) -> int:
        return len(self.context) // ID_BYTES + added_tokens(self.images)

    @property
    def sampled_tokens(self) -> int:
        return len(self.sampled) // ID_BYTES


def split_digests(joined: bytes) -> list[bytes]:
    return [joined[at : at + DIGEST_BYTES] for at in range(0, len(joined), DIGEST_BYTES)]


class _Versioned(Struct):
    format: int


# The header is JSON because it holds the caller's metadata, and msgpack has no large integers.
encode_header = msgspec.json.encode
encode_turn = msgspec.msgpack.encode
decode_turn = msgspec.msgpack.Decoder(Turn).decode


def decode_header(data: bytes) -> Header:
    if (stored := msgspec.json.decode(data, type=_Versioned).format) > FORMAT:
        raise Conflict(f"The session has format {stored}, and this replica reads up to {FORMAT}. Upgrade it.")
    return msgspec.json.decode(data, type=Header)
