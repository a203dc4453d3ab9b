"""Picks the reply format that reads back what the template itself writes."""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec.structs import replace

from gateway_service.codec.replies.declared import declared_family
from gateway_service.codec.replies.derive import derive
from gateway_service.codec.replies.families import FAMILIES, THINKING
from gateway_service.codec.replies.formats import Choice, Format, Frame, Inline
from gateway_service.codec.replies.frames import find_frame, find_thinking
from gateway_service.codec.replies.grammar import Grammar
from gateway_service.codec.replies.parser import Parser
from gateway_service.codec.replies.scanner import TextCollector
from gateway_service.codec.replies.style import ASKED, Style
from gateway_service.codec.strings import map_strings
from gateway_service.codec.template import probes
from gateway_service.codec.template.endings import Endings
from gateway_service.codec.template.rendering import Renderer
from gateway_service.codec.template.syntax import Syntax
from gateway_service.codec.tokens.symbols import Symbols
from gateway_service.core.conversation import Message, ToolCall
from gateway_service.errors import StartupError

HERMES = Choice("hermes", FAMILIES["hermes"])
# The first counts most. A template that cannot write the hard call faithfully may still write an easy one.
TRIALS = [
    probes.calling(probes.HARD_CALL),
    probes.calling(probes.WRITE),
    probes.calling(probes.WRITE, probes.READ),
    replace(probes.ANSWER, tool_calls=(probes.WRITE,)),
    probes.calling(probes.call("read_note", {})),
]


def named(name: str) -> Choice:
    family, _, thinking = name.partition("+")
    if family not in FAMILIES or thinking not in ("", "own_markers", *THINKING):
        raise StartupError(
            f"Unknown reply format {name!r}. Use one of {', '.join(FAMILIES)}; "
            f"for reasoning, add one of {', '.join(f'+{one}' for one in (*THINKING, 'own_markers'))}."
        )
    return Choice(family, FAMILIES[family], thinking=THINKING.get(thinking))


class Chooser:
    def __init__(self, renderer: Renderer, symbols: Symbols, endings: Endings) -> None:
        self._renderer = renderer
        self._symbols = symbols
        self._endings = endings
        self._frame = Frame()
        self._frame = Frame(find_thinking(renderer, self.style(HERMES)))
        self._frame = find_frame(self.style(HERMES), endings.text.closers)

    def style(self, choice: Choice) -> Style:
        grammar = Grammar(self._format(choice), self._symbols)
        return Style(self._renderer, grammar, self._endings.text.closers)

    def probed(self, response_template: dict[str, Any] | None) -> Choice | None:
        """The first of those that read the most."""
        style = self.style(HERMES)
        trials = self._trials(style)
        best, best_score = None, [False] * len(trials)
        for choice in self._choices(style, response_template):
            if choice.name == "response_template" and best:
                continue
            score = self._score(choice, trials)
            if any(score[:2]) and score > best_score:
                # Stored sessions know a format by its name, so one that only reads more does not rename it.
                name = best.name if best and best_score[0] else choice.name
                best, best_score = replace(choice, name=name, misreads=not all(score)), score
            if best and all(best_score):
                break
        return best

    def tried(self, given: Choice) -> Choice:
        """A user's choice stands, since a model may have been tuned away from its template."""
        return replace(given, misreads=not all(self._score(given, self._trials(self.style(HERMES)))))

    def _trials(self, style: Style) -> list[tuple[Message, str]]:
        texts = [self._endings.before_stop(style.probe(reply)) for reply in TRIALS]
        return [(reply, text) for reply, text in zip(TRIALS, texts, strict=True) if "_note" in text]

    def _score(self, choice: Choice, trials: list[tuple[Message, str]]) -> list[bool]:
        grammar = Grammar(self._format(choice), self._symbols)
        return [_reads(grammar, reply, text) for reply, text in trials]

    def _choices(self, style: Style, response_template: dict[str, Any] | None) -> Iterator[Choice]:
        symbols = self._symbols

        def write(reply: Message) -> str:
            return symbols.encode(style.past_reasoning(self._endings.before_stop(style.probe(reply)))).strip()

        yield from (Choice(name, family) for name, family in FAMILIES.items())
        if response_template and style.probe(TRIALS[0]):
            example = self._renderer.capabilities.call_example
            if declared := declared_family(response_template, example, symbols.spell):
                yield Choice("response_template", declared)
        for syntax in derive(write, self._renderer.capabilities):
            spelled = map_strings(msgspec.to_builtins(syntax), symbols.spell)
            yield Choice("derived", Inline(msgspec.convert(spelled, Syntax)))

    def _format(self, choice: Choice) -> Format:
        frame = replace(self._frame, thinking=choice.thinking or self._frame.thinking)
        return choice.family.format(choice.name, frame, self._symbols.literal)


def _reads(grammar: Grammar, reply: Message, text: str) -> bool:
    _, got = Parser(grammar, TextCollector(), ASKED, text).finish(cut=False)
    expected = reply.text if reply.text in text and reply.text not in got.reasoning else ""
    return got.text.strip() == expected and [*map(meaning, got.tool_calls)] == [
        *map(meaning, reply.tool_calls)
    ]


def meaning(call: ToolCall) -> tuple[str, object]:
    return call.name, call.parsed_arguments()
