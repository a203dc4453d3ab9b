"""Compares recorded turns with a fresh render by their text, whichever ids spell it."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate

from gateway_service.codec.tokens.tokenizer import Tokenizer


def follow(tokenizer: Tokenizer, fresh: list[int], turns: Sequence[Sequence[int]]) -> tuple[int, list[int]]:
    """How many of the leading turns `fresh` extends, and the ids for the rest of it."""
    pieces = _pieces(tokenizer, fresh)
    text, ends = b"".join(pieces), [0]
    for turn in turns:
        recorded = b"".join(_pieces(tokenizer, turn))
        if not text.startswith(recorded, ends[-1]):
            break
        ends.append(ends[-1] + len(recorded))
    starts = [0, *accumulate(map(len, pieces))]
    for count in range(len(ends) - 1, 0, -1):
        # A turn that was cut short may end inside one of the fresh tokens, or even inside a character.
        index = bisect_left(starts, ends[count])
        try:
            remainder = text[ends[count] : starts[index]].decode()
        except UnicodeDecodeError:
            continue
        return count, (tokenizer.encode(remainder, inside=True) if remainder else []) + fresh[index:]
    return 0, fresh


def _pieces(tokenizer: Tokenizer, ids: Sequence[int]) -> list[bytes]:
    # No text holds the byte 0xFF, so a control token never equals its spelling.
    control, pieces = set(tokenizer.control_ids.values()), tokenizer.pieces
    return [b"\xff%d\xff" % token if token in control else pieces[token] for token in ids]
