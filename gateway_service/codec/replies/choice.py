"""Picks the reply format that reads back what the template itself writes."""

from collections.abc import Iterator
from typing import Any

from gateway_service.codec import samples
from gateway_service.codec.endings import Endings
from gateway_service.codec.rendering import Renderer
from gateway_service.codec.replies.declared import declared_family
from gateway_service.codec.replies.formats import FAMILIES, THINKING, Format, Thinking
from gateway_service.codec.replies.parser import Parser
from gateway_service.codec.replies.scanner import Grammar
from gateway_service.codec.replies.style import ASKED, Style
from gateway_service.codec.replies.symbols import Symbols
from gateway_service.codec.replies.writer import Writer
from gateway_service.conversation import ToolCall
from gateway_service.errors import StartupError


class Chooser:
    def __init__(self, renderer: Renderer, symbols: Symbols, endings: Endings) -> None:
        self._renderer = renderer
        self._symbols = symbols
        self._endings = endings
        self._thinking = self._find_thinking()
        self.fallback = self._style(FAMILIES["hermes"].format("hermes", self._thinking))

    def named(self, name: str) -> Style:
        family, _, thinking = name.partition("+")
        known = THINKING | ({self._thinking.name: self._thinking} if self._thinking else {})
        if family not in FAMILIES or thinking not in ("", *known):
            raise StartupError(
                f"Unknown reply format {name!r}. Use one of {', '.join(FAMILIES)}; "
                f"for reasoning, add one of {', '.join(f'+{one}' for one in THINKING)}."
            )
        return self._style(FAMILIES[family].format(family, known.get(thinking, self._thinking)))

    def probed(self, response_template: dict[str, Any] | None) -> Style | None:
        # A template that cannot write the hard call faithfully may still write an easy one.
        calls = samples.HARD_CALL, samples.WRITE
        texts = [self._endings.before_stop(self.fallback.sample(samples.calling(call))) for call in calls]
        for call, text in zip(calls, texts, strict=True):
            for format in self._formats(response_template):
                reply = Parser(Grammar(format, self._symbols), Writer(), ASKED, text).finish(cut=False)[1]
                if not reply.content and list(map(meaning, reply.tool_calls)) == [meaning(call)]:
                    return self._style(format)
        return None

    def _formats(self, response_template: dict[str, Any] | None) -> Iterator[Format]:
        for name, family in FAMILIES.items():
            yield family.format(name, self._thinking)
        example = self._renderer.dialect.call_example
        if response_template and (
            declared := declared_family(response_template, example, self._symbols.spell)
        ):
            yield declared.format("response_template", self._thinking)

    def _find_thinking(self) -> Thinking | None:
        """Known markers count even where a template only strips them from earlier replies."""
        source = self._renderer.template.source
        for known in THINKING.values():
            if known.open in source or known.close in source:
                return known
        text = self._style(FAMILIES["hermes"].format("hermes", None)).sample(samples.THOUGHT)
        before, _, rest = text.partition(samples.THOUGHT.reasoning)
        markers = before.strip(), rest.partition(samples.THOUGHT.content)[0].strip()
        return Thinking("own_markers", *markers) if all(markers) else None

    def _style(self, format: Format) -> Style:
        return Style(self._renderer, Grammar(format, self._symbols), self._endings.text.closers)


def meaning(call: ToolCall) -> tuple[str, object]:
    return call.name, call.parsed_arguments()
