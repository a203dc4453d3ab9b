"""The requests of a session that failed, and which of them a later reply has made good."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple, cast, get_args

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from client_sdk.records import Limit, SessionOptions
from gateway_service.errors import GatewayError
from gateway_service.sessions.agents import is_trained
from gateway_service.sessions.tree import Tree

UNHEARD = "unheard"
"""No failure of its own: it marks a turn, stored or not, whose agent never got the end of the reply."""
# These stand for any request, and for any of a trained agent.
_ANYONE, _TRAINED = b"anyone", b"trained"


class Incident(Struct, frozen=True, kw_only=True, omit_defaults=True):
    cause: str
    began_at: float
    known_turns: int | None = None
    """How many the log had when the request began, if it could be read."""
    request: bytes = b""
    """Its digest. Empty if it could not be read: then any later reply to a trained agent makes it good."""
    agent: str | None = None
    turn_id: str = ""
    knows_revisions: bool = False
    """The replica that recorded it does. An older one crashes on the first that it reads."""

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
    def __init__(self, tree: Tree, options: SessionOptions, incidents: Sequence[Incident]) -> None:
        self._tree, self._options = tree, options
        self._failures = [incident for incident in incidents if incident.cause != UNHEARD]
        if self._failures and any(turn.shares_context for turn in tree.turns.values()):
            self._failures = list(map(_beside_revisions, self._failures))
        self._unheard = {one.turn_id: one for one in incidents if one.cause == UNHEARD}
        self._replies = _latest_replies(tree, options, self._unheard.keys()) if incidents else {}

    def standing(self) -> dict[str, int]:
        """By cause, the number of different requests."""
        requests = {(one.cause, one.request) for one in self._failures if not self._is_made_good(one)}
        if self.limit() == "max_turns" and self.replaced_turns():
            # A reply that never arrived has used up one of the turns.
            requests.add(("store", b""))
        return dict(sorted(Counter(cause for cause, _ in requests).items()))

    def limit(self) -> Limit | None:
        """The one for which the last request was refused. A judge that speaks afterwards does not hide it."""
        refusals = [
            one for one in self._failures if one.cause in get_args(Limit) and not self._has_later_reply(one)
        ]
        last = max(refusals, key=lambda one: one.began_at, default=None)
        return cast(Limit, last.cause) if last else None

    def replaced_turns(self) -> set[str]:
        """Those that are stored, though the agent never got them, and asked again or went on without."""
        stored = (self._unheard[turn_id] for turn_id in self._unheard.keys() & self._tree.turns.keys())
        return {one.turn_id for one in stored if self._is_made_good(one) or self._has_later_reply(one)}

    def is_lost(self, turn_id: str) -> bool:
        """For an id that the session gave out."""
        return turn_id not in self._tree.turns and turn_id not in self._unheard

    def _is_made_good(self, incident: Incident) -> bool:
        if not incident.request:
            return self._has_later_reply(incident)
        latest = self._replies.get(incident.request, _Latest())
        # Only the clock can tell where the log could not be read, or has lost its end since.
        if incident.known_turns is not None and latest.position > incident.known_turns:
            return True
        return latest.began_at > incident.began_at

    def _has_later_reply(self, incident: Incident) -> bool:
        whose = _TRAINED if is_trained(self._options, incident.agent) else _ANYONE
        latest = self._replies.get(whose, _Latest())
        return latest.position > (incident.known_turns or 0) and latest.began_at >= incident.began_at


def _beside_revisions(incident: Incident) -> Incident:
    """Where a replica could not read the session, its crash is not the agent's doing."""
    if incident.cause == GatewayError.incident and not incident.knows_revisions:
        return replace(incident, cause="mismatch")
    return incident


def _latest_replies(tree: Tree, options: SessionOptions, unheard: Collection[str]) -> dict[bytes, _Latest]:
    """For each request, the latest reply to it or to one that goes on from it."""
    below: dict[str | None, _Latest] = {}
    replies: dict[bytes, _Latest] = {}
    for position, turn in reversed(list(enumerate(tree.turns.values(), 1))):
        latest = below.get(turn.id, _Latest())
        if turn.id not in unheard:
            # An earlier release records no time, so for its turns the position alone decides.
            latest = latest.joined(_Latest(position, turn.began_at or math.inf))
        below[turn.parent_id] = latest.joined(below.get(turn.parent_id, _Latest()))
        requests = [*turn.requests(), _ANYONE]
        if is_trained(options, turn.agent):
            requests.append(_TRAINED)
        for request in requests:
            replies[request] = latest.joined(replies.get(request, _Latest()))
    return replies
