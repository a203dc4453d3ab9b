"""A session's turns, and the indexes that matching and rows need."""

from collections.abc import Iterator, Sequence

from gateway_service.sessions.turns import ID_BYTES, Turn, ids_json, unpack_ids


class Tree:
    def __init__(self) -> None:
        self.turns: dict[str, Turn] = {}
        self.children: dict[str | None, list[Turn]] = {}
        self.by_request: dict[bytes, list[Turn]] = {}
        self.first_echo: dict[str, bytes] = {}
        self.tokens = 0
        self._prefixes: dict[str, tuple[bytes, int]] = {}

    def add(self, turn: Turn) -> None:
        self.turns[turn.id] = turn
        self.children.setdefault(turn.parent_id, []).append(turn)
        self.by_request.setdefault(turn.request, []).append(turn)
        if turn.echoed_id is not None:
            self.first_echo.setdefault(turn.echoed_id, turn.echo)
        self.tokens += (len(turn.context) + len(turn.sampled)) // ID_BYTES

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
        """The ids of a new turn's prompt, as parts of a JSON list, and their number."""
        parts: list[bytes] = []
        length = len(context)
        for text, count, dropped in self._upwards(parent, drops_last_id):
            parts.append(text.rpartition(b",")[0] if dropped else text)
            length += count - dropped
        return [part for part in (*reversed(parts), ids_json(context)) if part], length

    def _upwards(self, turn: Turn | None, dropped: bool) -> Iterator[tuple[bytes, int, bool]]:
        while turn is not None:
            if (ready := self._prefixes.get(turn.id)) is None:
                ids = unpack_ids(turn.context + turn.sampled)
                ready = self._prefixes[turn.id] = ids_json(ids), len(ids)
            yield *ready, dropped
            dropped = turn.drops_last_id
            turn = None if turn.parent_id is None else self.turns[turn.parent_id]
