"""A session's turns, and the indexes that matching and rows need."""

from collections import Counter
from collections.abc import Sequence

from gateway_service.core.images import expanded
from gateway_service.core.tokens import ids_json, unpack_ids
from gateway_service.sessions.turns import Turn


class Tree:
    def __init__(self) -> None:
        self.turns: dict[str, Turn] = {}
        self.children: dict[str | None, list[Turn]] = {}
        self.by_request: dict[bytes, list[Turn]] = {}
        self.first_echo: dict[str, bytes] = {}
        self.turns_of: Counter[str | None] = Counter()
        """By agent."""
        self.tokens = 0
        """Of the turns whose ids may be kept as JSON."""
        self.row_tokens = 0
        self.blobs: set[str] = set()
        self.blob_bytes = 0
        self._lengths: dict[str | None, int] = {None: 0}
        self._json: dict[str, bytes] = {}

    def add(self, turn: Turn) -> None:
        added = turn.context_tokens + turn.sampled_tokens
        if not turn.shares_context:
            self.tokens += added
        self.row_tokens += added + self.repeated_tokens(turn.parent_id)
        self._lengths[turn.id] = self._lengths[turn.parent_id] + added - turn.drops_last_id
        self.blobs.update(turn.blobs())
        self.blob_bytes += turn.blob_bytes
        self.turns[turn.id] = turn
        self.turns_of[turn.agent] += 1
        self.children.setdefault(turn.parent_id, []).append(turn)
        self.by_request.setdefault(turn.request, []).append(turn)
        if turn.echoed_id is not None:
            self.first_echo.setdefault(turn.echoed_id, turn.echo)

    def repeated_tokens(self, parent_id: str | None) -> int:
        """How many recorded tokens a new turn would bring into one more row."""
        return self._lengths[parent_id] if parent_id in self.children else 0

    @property
    def latest(self) -> Turn | None:
        return next(reversed(self.turns.values()), None)

    def path(self, turn: Turn) -> list[Turn]:
        """From the root down to `turn`."""
        path = [turn]
        while turn.parent_id is not None:
            turn = self.turns[turn.parent_id]
            path.append(turn)
        path.reverse()
        return path

    def prompt(
        self, parent: Turn | None, context: Sequence[int], drops_last_id: bool
    ) -> tuple[list[bytes], int]:
        """The ids of a new turn's prompt, as parts of a JSON list with one placeholder an image.

        With them comes the number of ids before `context`, images expanded.
        """
        parts, dropped = [ids_json(context)], drops_last_id
        for turn in reversed(self.path(parent) if parent else []):
            own = self._json_of(turn)
            parts.append(own.rpartition(b",")[0] if dropped else own)
            dropped = turn.drops_last_id
        return list(filter(None, reversed(parts))), self._lengths[
            parent.id if parent else None
        ] - drops_last_id

    def expanded_context(self, turn: Turn) -> bytes:
        return expanded(turn.context, turn.images, self._lengths[turn.parent_id] - turn.drops_last_id)

    def _json_of(self, turn: Turn) -> bytes:
        if (spelled := self._json.get(turn.id)) is None:
            spelled = ids_json(unpack_ids(turn.context + turn.sampled))
            if not turn.shares_context:
                self._json[turn.id] = spelled
        return spelled
