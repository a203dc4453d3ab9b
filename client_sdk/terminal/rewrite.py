"""What a chat template rewrote, by the rules of the viewer's rewrite.js."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate

from client_sdk.records import RecordedTurn, Trajectory, Vocabulary
from client_sdk.rows.lazy import peek, recorded_turns
from client_sdk.terminal.spelling import Spelling

TOKENS_BEFORE = 4
CHARS_BEFORE_END_TOKEN = 40


def rewrite_of(
    old_row: Trajectory, old_end: int, new_row: Trajectory, new_end: int, vocabulary: Vocabulary
) -> tuple[str, str] | None:
    """Both rows' text, from just before they part to the end of the first turn that reads differently.

    The ends are offsets in `response_ids`. `None` if no turn before `old_end` reads differently.
    """
    old_ids, new_ids = _ids(old_row, old_end), _ids(new_row, new_end)
    start = max(0, first_difference(old_ids, new_ids) - TOKENS_BEFORE)
    pieces = Spelling(old_row, vocabulary).pieces(old_ids)[start:]
    now = "".join(Spelling(new_row, vocabulary).pieces(new_ids)[start:])
    same = first_difference("".join(pieces), now)
    kept = start + sum(end <= same for end in accumulate(map(len, pieces)))
    if kept == len(old_ids):
        return None
    offset = len(old_ids) - old_end
    turn = next(turn for turn in recorded_turns(old_row) if offset + turn.end > kept)
    old = "".join(pieces[: offset + turn.end - start])
    special = {
        token: vocabulary.pieces[token] for token in vocabulary.special_ids if token in vocabulary.pieces
    }
    end_token = special.get(old_ids[offset + turn.end - 1], "")
    said = "" if _is_only_reasoning(old_row, turn) else old.removesuffix(end_token).rstrip()
    # A later reply may say the same, so the search stops after as many messages as `old` has.
    within = end_token.join(now.split(end_token)[: old.count(end_token)]) if end_token else now
    end = _end_of(said, within, min(same, len(said))) if said else same
    if end_token:
        # The template may close the reply with another token than the model did.
        near = now[: end + CHARS_BEFORE_END_TOKEN + len(end_token)]
        found = ((near.find(piece, max(0, end - len(piece) + 1)), piece) for piece in special.values())
        end = min((at + len(piece) for at, piece in found if at >= 0), default=end)
    lead = "…" * (start > 0)
    return lead + old, lead + now[:end]


def first_difference(one: Sequence[object], other: Sequence[object]) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(one), len(other)))


def _ids(row: Trajectory, end: int) -> list[int]:
    return [*peek(row, "prompt_ids"), *peek(row, "response_ids")[:end]]


def _is_only_reasoning(row: Trajectory, turn: RecordedTurn) -> bool:
    if turn.message_index is None:
        return False
    reply = peek(row, "messages")[turn.message_index]
    return not (reply.get("content") or reply.get("tool_calls"))


def _end_of(said: str, text: str, earliest: int) -> int:
    """Where the longest ending of `said` that `text` has first ends there, from `earliest` on."""

    def find(length: int) -> int:
        return text.find(said[-length:], max(0, earliest - length))

    length = bisect_left(range(1, len(said) + 1), True, key=lambda length: find(length) < 0)
    return find(length) + length if length else earliest
