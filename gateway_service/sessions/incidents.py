"""The requests of a session that failed, and which of them a later reply has made good."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, cast, get_args

import msgspec
from msgspec import Struct

from client_sdk.records import Limit
from gateway_service.sessions.tree import Tree

UNHEARD = "unheard"
"""No failure of its own: it marks a turn that may be stored, though its agent never got the reply."""


class Incident(Struct, frozen=True, kw_only=True, omit_defaults=True):
    cause: str
    began_at: float
    known_turns: int = 0
    """The log had at least so many when the request began."""
    request: bytes = b""
    """Its digest. Empty if it could not be read: then any later reply makes it good."""
    turn_id: str = ""

    @property
    def key(self) -> str:
        """The same for an agent's retries of one request."""
        return f"{self.cause}:{self.turn_id or self.request.hex()}:{self.known_turns}"


encode_incident = msgspec.msgpack.encode
decode_incident = msgspec.msgpack.Decoder(Incident).decode


class _Latest(NamedTuple):
    """Of some turns: how long the log was with the last of them, and when the last began."""

    position: int = 0
    began_at: float = 0.0

    def joined(self, other: "_Latest") -> "_Latest":
        return _Latest(max(self.position, other.position), max(self.began_at, other.began_at))


class Incidents:
    def __init__(self, tree: Tree, incidents: Sequence[Incident]) -> None:
        self._failures = [incident for incident in incidents if incident.cause != UNHEARD]
        self._unheard = [incident for incident in incidents if incident.cause == UNHEARD]
        self._replies = _latest_replies(tree, {one.turn_id for one in self._unheard}) if incidents else {}

    def standing(self) -> dict[str, int]:
        """By cause, the number of different requests."""
        requests = {(one.cause, one.request) for one in self._failures if not self._is_made_good(one)}
        return dict(sorted(Counter(cause for cause, _ in requests).items()))

    def limit(self) -> Limit | None:
        """The one for which the last request was refused."""
        refusals = [one for one in self._failures if one.cause in get_args(Limit)]
        last = max(refusals, key=lambda one: one.began_at, default=None)
        if last is None or self._has_later_reply(last):
            return None
        return cast(Limit, last.cause)

    def replaced_turns(self) -> set[str]:
        """Those that the agent never got, and asked for again."""
        return {one.turn_id for one in self._unheard if self._is_made_good(one)}

    def _is_made_good(self, incident: Incident) -> bool:
        if not incident.request:
            return self._has_later_reply(incident)
        latest = self._replies.get(incident.request, _Latest())
        # A log that has lost its end is shorter than was known, and then only the clock can tell.
        return latest.position > incident.known_turns or latest.began_at > incident.began_at

    def _has_later_reply(self, incident: Incident) -> bool:
        latest = self._replies.get(b"", _Latest())
        return latest.position > incident.known_turns and latest.began_at >= incident.began_at


def _latest_replies(tree: Tree, unheard: set[str]) -> dict[bytes, _Latest]:
    """For each request, the latest reply to it or to one that goes on from it. `b""` stands for any."""
    below: dict[str | None, _Latest] = {}
    replies: dict[bytes, _Latest] = {}
    for position, turn in reversed(list(enumerate(tree.turns.values(), 1))):
        latest = below.get(turn.id, _Latest())
        if turn.id not in unheard:
            # An earlier release records no time, so for its turns the position alone decides.
            latest = latest.joined(_Latest(position, turn.began_at or math.inf))
        below[turn.parent_id] = latest.joined(below.get(turn.parent_id, _Latest()))
        for request in (b"", *turn.requests()):
            replies[request] = latest.joined(replies.get(request, _Latest()))
    return replies
