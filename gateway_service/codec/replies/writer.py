"""Collects a reply's reasoning and text, without the whitespace that only sets markers apart."""

from typing import Literal

from gateway_service.events import Delta

Field = Literal["reasoning", "content"]


class Writer:
    def __init__(self, lead: str = "", trail: str = "") -> None:
        """`lead` and `trail` are the whitespace that the template itself puts around a reply's text."""
        self._lead = lead
        self._trail = trail
        self._parts: dict[Field, list[str]] = {"reasoning": [], "content": []}
        self._begun: set[Field] = set()
        self._ended: set[Field] = set()
        self._space: list[str] = []
        self._after_marker = False
        self._deltas: list[Delta] = []

    def write(self, field: Field, text: str) -> None:
        words = text.rstrip()
        if not words:
            self._space.append(text)
            return
        space = text[len(words) :]
        if self._space:
            words = "".join(self._space) + words
        self._space = [space] if space else []
        if field not in self._begun:
            self._begun.add(field)
            words = words.lstrip("\n") if self._after_marker else words.removeprefix(self._lead)
        elif field in self._ended:
            # The reply has another message of the same kind.
            self._ended.remove(field)
            words = "\n\n" + words.lstrip("\n")
        self._add(field, words)

    def pass_marker(self) -> None:
        self._space = []
        self._after_marker = True
        self._ended = set(self._begun)

    def close(self) -> None:
        """Whitespace at the very end of a text is part of it."""
        space = "".join(self._space).removesuffix(self._trail)
        if space and ("content" in self._begun or not self._after_marker):
            self._add("content", space)

    def forget(self) -> None:
        self._parts = {"reasoning": [], "content": []}
        self._space = []
        self._deltas = []

    def take_deltas(self) -> list[Delta]:
        deltas, self._deltas = self._deltas, []
        return deltas

    def text(self, field: Field) -> str:
        return "".join(self._parts[field])

    def _add(self, field: Field, text: str) -> None:
        self._parts[field].append(text)
        self._deltas.append(Delta(field, text))
