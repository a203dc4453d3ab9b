"""What finalize gave, in whichever form the gateway sent it."""

from collections import Counter

from msgspec import Struct

from client_sdk.errors import GatewayRefusal
from client_sdk.records import KINDS, UNSELECTED, WAITED_FOR_ENGINE, Limit, Select, SessionRows, Trajectory
from client_sdk.rows.checking import check_tree
from client_sdk.rows.lazy import trajectories_in
from client_sdk.rows.tree import TREE_SCHEMA_VERSION, RowTree, TurnOutline
from client_sdk.running.control import Answer


class Finalized(Struct):
    rows: list[Trajectory]
    """The selected ones, `main` first."""
    turns: dict[str, TurnOutline]
    """All of the session's."""
    model: str
    dropped: dict[str, int]
    incidents: dict[str, int]
    limit: Limit | None
    main_guessed: bool


class _Stamp(Struct):
    schema_version: int


def read_finalized(answer: Answer, select: Select) -> Finalized:
    # First, since rows of a later version may have any shape.
    version = answer.decode(_Stamp).schema_version
    if version > TREE_SCHEMA_VERSION:
        raise GatewayRefusal(f"The gateway sends rows of version {version}. Upgrade this SDK.")
    try:
        if version == TREE_SCHEMA_VERSION:
            return _from_tree(answer.decode(RowTree))
        return _from_rows(answer.decode(SessionRows), select)
    except ValueError as error:
        raise answer.refusal(error) from None


def _from_tree(tree: RowTree) -> Finalized:
    check_tree(tree)
    turns = {turn.id: turn for turn in tree.unselected_turns}
    for leaf in tree.leaves:
        place: int | None = leaf.turn
        while place is not None and (turn := tree.turns[place]).id not in turns:
            turns[turn.id] = TurnOutline(
                turn.id,
                leaf.agent,
                leaf.kind == "frozen",
                turn.began_at,
                turn.seconds,
                WAITED_FOR_ENGINE in turn.notes,
            )
            place = turn.parent
    rows = trajectories_in(tree)
    return Finalized(rows, turns, tree.model, tree.dropped, tree.incidents, tree.limit, tree.main_guessed)


def _from_rows(sent: SessionRows, select: Select) -> Finalized:
    """Earlier gateways send all rows, whatever is selected."""
    rows, turns, dropped = [], {}, Counter(sent.dropped)
    for row in sent.trajectories:
        for turn in row.turns:
            turns[turn.id] = TurnOutline(
                turn.id,
                row.agent,
                row.kind == "frozen",
                turn.began_at,
                turn.seconds,
                WAITED_FOR_ENGINE in turn.notes,
            )
        if row.kind not in KINDS[select]:
            dropped[UNSELECTED] += row.response_mask.count(1)
            continue
        try:
            rows.append(row.unpack(sent.blobs))
        except KeyError:
            raise ValueError("a row lacks a blob") from None
    return Finalized(rows, turns, sent.model, dict(+dropped), sent.incidents, sent.limit, sent.main_guessed)
