"""The answer to finalize in which each turn and each message comes once, however many rows hold it."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from client_sdk.blobs import ImageSpan, StoredExperts
from client_sdk.records import FinishReason, Fork, Kind, Limit, Sampling, VersionSpan

TREE_SCHEMA_VERSION = 3

Index = Annotated[int, Meta(ge=0)]


class Repeat(Struct, frozen=True):
    """A root begins with the first `ids` context ids and `messages` messages of the earlier root `turn`."""

    turn: Index
    ids: Index
    messages: Index


class TreeTurn(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What a turn adds to its parent. Ids and columns are packed as those of a row are."""

    id: str
    parent: Index | None = None
    drops_last_id: bool = False
    """The parent's last sampled id is left out before `context`."""
    repeat: Repeat | None = None
    context: bytes
    sampled: bytes
    logprobs: bytes
    columns: dict[str, bytes] = {}
    messages: bytes
    """Places in the tree's `messages`, packed as ids are. The last is the reply."""
    tools: Index | None = None
    """Of a root. Other tools start another root, so they are those of every turn below it."""
    images: tuple[ImageSpan, ...] = ()
    experts: StoredExperts | None = None
    stray_placeholder: bool = False
    finish_reason: FinishReason
    weight_versions: list[VersionSpan]
    """Offsets are within `sampled`."""
    sampling: Sampling
    adapter: str | None = None
    notes: tuple[str, ...] = ()
    fork: Fork | None = None
    began_at: float | None = None
    seconds: float | None = None
    cached_tokens: int | None = None

    def blobs(self) -> list[str]:
        return [*(image.digest for image in self.images), *(self.experts.digests if self.experts else ())]


class Leaf(Struct, frozen=True, omit_defaults=True):
    """A row is the path from a root to `turn`."""

    turn: Index
    kind: Kind
    trains_from: Index
    """An offset in its `response_ids`. It trains the sampled tokens from there on, and no others."""
    agent: str | None = None


class TurnOutline(Struct, frozen=True, array_like=True):
    """What an episode needs to know of a turn, even if it keeps no row with it."""

    id: str
    agent: str | None
    frozen: bool
    began_at: float | None
    seconds: float | None
    waited: bool = False
    """For an engine to come back."""


class RowTree(Struct, kw_only=True):
    """Turns are named by their places in `turns`, where each comes after those that it names."""

    schema_version: int
    session_id: str
    model: str
    turns: list[TreeTurn]
    leaves: list[Leaf]
    """In the order of the rows."""
    messages: list[dict[str, Any]]
    tools: list[bytes]
    """Each is a list of schemas, as JSON."""
    unselected_turns: list[TurnOutline]
    dropped: dict[str, int]
    incidents: dict[str, int]
    limit: Limit | None
    main_guessed: bool
    blobs: dict[str, bytes] = {}
