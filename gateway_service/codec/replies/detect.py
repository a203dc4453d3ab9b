"""Picks the reply format that reads back what the template itself writes."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from gateway_service.codec.replies.cursor import Call, Cursor
from gateway_service.codec.replies.formats import FAMILIES, THINKING, Format, Inline, Thinking
from gateway_service.codec.replies.grammar import Grammar
from gateway_service.codec.replies.parser import Parser
from gateway_service.codec.replies.scanner import TextCollector
from gateway_service.codec.replies.style import ASKED, Style
from gateway_service.codec.template import probes
from gateway_service.codec.template.endings import Endings
from gateway_service.codec.template.rendering import Renderer
from gateway_service.codec.tokens.symbols import Symbols
from gateway_service.core.conversation import ToolCall
from gateway_service.errors import StartupError

_TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")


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
        calls = probes.HARD_CALL, probes.WRITE
        texts = [self._endings.before_stop(self.fallback.probe(probes.calling(call))) for call in calls]
        for call, text in zip(calls, texts, strict=True):
            for format in self._formats(response_template):
                reply = Parser(Grammar(format, self._symbols), TextCollector(), ASKED, text).finish(
                    cut=False
                )[1]
                if not reply.text and list(map(meaning, reply.tool_calls)) == [meaning(call)]:
                    return self._style(format)
        return None

    def _formats(self, response_template: dict[str, Any] | None) -> Iterator[Format]:
        for name, family in FAMILIES.items():
            yield family.format(name, self._thinking)
        example = self._renderer.capabilities.call_example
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
        text = self._style(FAMILIES["hermes"].format("hermes", None)).probe(probes.THOUGHT)
        before, _, rest = text.partition(probes.THOUGHT.reasoning)
        markers = before.strip(), rest.partition(probes.THOUGHT.text)[0].strip()
        return Thinking("own_markers", *markers) if all(markers) else None

    def _style(self, format: Format) -> Style:
        return Style(self._renderer, Grammar(format, self._symbols), self._endings.text.closers)


def meaning(call: ToolCall) -> tuple[str, object]:
    return call.name, call.parsed_arguments()


def declared_family(template: dict[str, Any], example: str, spell: Callable[[str], str]) -> Inline | None:
    """Reads calls by the `response_template` that some tokenizers declare, for a format that is not built in.

    `example` is a call as the chat template writes it, which shows the tags around one.
    """
    tags = _TAG.findall(example)
    if not tags:
        return None
    try:
        from transformers.utils.chat_parsing import parse_response
    except ImportError:
        raise StartupError(
            "This model's tool calls are read by its `response_template`, which needs transformers. "
            "Run: pip install 'transformers>=5.27'"
        ) from None
    closer = tags[-1] if example.rstrip().endswith(tags[-1]) else ""

    def read(cursor: Cursor) -> list[Call]:
        # That parser would take a call that was cut short as whole.
        end = cursor.text.rindex(cursor.literal(closer), cursor.at) + len(cursor.literal(closer))
        text, cursor.at = spell(cursor.text[cursor.at : end]), end
        try:
            calls = parse_response(text, template, prefix="", tools=list(cursor.tools.schemas))["tool_calls"]
            return [(str(call["function"]["name"]), dict(call["function"]["arguments"])) for call in calls]
        except (KeyError, TypeError) as error:
            raise ValueError("the response template finds no call") from error

    return Inline(read, tags[0])
