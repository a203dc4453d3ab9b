r"""A row's tokens as whole characters, by the rules of the viewer's spelling.js.

A vocabulary writes a byte that is only part of a character as `\xe4`.
"""

import json
import re
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, pairwise

from client_sdk.records import Trajectory, Vocabulary
from client_sdk.rows.lazy import peek

# The first byte says how many follow. Each # is one of those.
SPLIT_CHARACTER = re.compile(r"\\x(?:[cd][0-9a-f]|e[0-9a-f]#|f[0-4]##)#".replace("#", r"\\x[89ab][0-9a-f]"))


class Spelling:
    def __init__(self, row: Trajectory, vocabulary: Vocabulary) -> None:
        self._row, self._vocabulary = row, vocabulary
        self._characters: dict[str, str] = {}

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """One for each id. A split character goes to its first token, so the next may be left empty."""
        pieces = [self._vocabulary.pieces.get(token, f"<{token}>") for token in ids]
        drawn = "".join(pieces)
        splits = SPLIT_CHARACTER.finditer(drawn)
        moved = {inside: split.end() for split in splits for inside in range(split.start() + 1, split.end())}
        if not moved:
            return pieces
        ends = (moved.get(end, end) for end in accumulate(map(len, pieces), initial=0))
        return [SPLIT_CHARACTER.sub(self._character, drawn[start:end]) for start, end in pairwise(ends)]

    def _character(self, split: re.Match[str]) -> str:
        if split[0] not in self._characters:
            self._characters[split[0]] = self._read(split[0])
        return self._characters[split[0]]

    def _read(self, escapes: str) -> str:
        r"""Code can spell out `\xde\xad`, and only the messages tell."""
        character = bytes.fromhex(escapes.replace("\\x", "")).decode(errors="backslashreplace")
        return escapes if escapes in self._spelled and character not in self._said else character

    @cached_property
    def _said(self) -> str:
        return json.dumps(peek(self._row, "messages"), ensure_ascii=False, default=str)

    @cached_property
    def _spelled(self) -> set[str]:
        return set(SPLIT_CHARACTER.findall(re.sub(r"\\+", r"\\", self._said)))
