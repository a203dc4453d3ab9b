"""Where a turn is printed. Rows share the turns before a fork."""

from collections.abc import Sequence
from typing import NamedTuple

from client_sdk.records import RecordedTurn, Trajectory
from client_sdk.rows.lazy import recorded_turns


class Place(NamedTuple):
    number: int
    """Of the turn in its row."""
    row_index: int | None
    row: Trajectory
    turn: RecordedTurn


def turn_places(rows: Sequence[Trajectory]) -> dict[str, Place]:
    """By id, each turn's place in the first row that holds it."""
    places: dict[str, Place] = {}
    for index, row in enumerate(rows):
        for number, turn in enumerate(recorded_turns(row), 1):
            if turn.id not in places:
                places[turn.id] = Place(number, index, row, turn)
    return places
