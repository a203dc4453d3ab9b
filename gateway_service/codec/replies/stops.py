"""An agent's stop strings. They end the answer, and mean nothing in reasoning."""

from collections.abc import Sequence

from gateway_service.codec.replies.formats import Place
from gateway_service.codec.replies.grammar import Grammar


class Stops:
    """Passes a reply on, up to the first stop string that is completed in its answer."""

    def __init__(self, stop: Sequence[str], grammar: Grammar, place: Place) -> None:
        self.found: str | None = None
        self._strings = {
            form: string for string in stop if string for form in (string, grammar.symbols.encode(string))
        }
        self._grammar = grammar
        self._place = place
        self._unplaced = ""
        self._held = ""

    @property
    def is_undecided(self) -> bool:
        return bool(self._held or self._unplaced)

    def feed(self, text: str, *, final: bool = False) -> str:
        text, at, passed = self._unplaced + text, 0, []
        self._unplaced = ""
        while at < len(text) and self.found is None:
            if self._only_answer_is_left():
                passed.append(self._search(text[at:]))
                break
            step = self._grammar.exits[self._place].step(text, at, final)
            if self._place == "content":
                passed.append(self._search(text[at : step.end]))
            elif self._grammar.exits[self._place].otherwise:
                # The space before an answer may begin a stop string, but is not one by itself.
                passed.append(self._hold(self._held + text[at : step.end]))
            else:
                passed.append(text[at : step.end])
            if step.place is None:
                self._unplaced = text[step.end :]
                break
            if step.next > step.end and self.found is None:
                passed += [self._release(), text[step.end : step.next]]
            at, self._place = step.next, step.place
        if final:
            passed.append(self._release())
        return "".join(passed)

    def _only_answer_is_left(self) -> bool:
        format = self._grammar.format
        if self._place == "content":
            return not format.message_end
        return self._place in ("call", "raw") or not format.has_reasoning

    def _search(self, new: str) -> str:
        text, old = self._held + new, len(self._held)
        places = ((text.find(form, max(0, old - len(form) + 1)), form) for form in self._strings)
        if hits := [(at + len(form), at, form) for at, form in places if at >= 0]:
            _, start, form = min(hits)
            self.found, self._held = self._strings[form], ""
            return text[:start]
        return self._hold(text)

    def _hold(self, text: str) -> str:
        end = min((_begins(text, form) for form in self._strings), default=len(text))
        self._held = text[end:]
        return text[:end]

    def _release(self) -> str:
        held, self._held = self._held, ""
        return held


def _begins(text: str, string: str) -> int:
    """From where on the text may yet grow into the string; its length if nowhere."""
    at = max(0, len(text) - len(string) + 1)
    while (at := text.find(string[0], at)) >= 0:
        if string.startswith(text[at:]):
            return at
        at += 1
    return len(text)
