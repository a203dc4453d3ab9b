"""Picks the reply format that reads back what the template itself writes."""

from gateway_service.codec import samples
from gateway_service.codec.endings import Endings
from gateway_service.codec.rendering import Renderer
from gateway_service.codec.replies.formats import FAMILIES, THINKING
from gateway_service.codec.replies.parser import Parser
from gateway_service.codec.replies.scanner import Grammar
from gateway_service.codec.replies.style import ASKED, Style
from gateway_service.codec.replies.symbols import Symbols
from gateway_service.codec.replies.writer import Writer
from gateway_service.conversation import ToolCall
from gateway_service.errors import InvalidRequest, StartupError


def choose_style(
    renderer: Renderer, symbols: Symbols, endings: Endings, name: str | None
) -> tuple[Style, bool]:
    """Also says whether tool calls can be read: a format that was asked for by name is trusted."""
    family, _, thinking = (name or "").partition("+")
    if name is not None and (family not in FAMILIES or thinking not in ("", *THINKING)):
        raise StartupError(
            f"Unknown reply format {name!r}. Use one of {', '.join(FAMILIES)}; "
            f"for reasoning, add one of {', '.join(f'+{one}' for one in THINKING)}."
        )
    source = renderer.template.source
    mentioned = next(
        (key for key, one in THINKING.items() if one.open in source or one.close in source), None
    )

    def style(family: str) -> Style:
        grammar = Grammar(FAMILIES[family].format(family, thinking or mentioned), symbols)
        return Style(renderer, grammar, endings.text.closers)

    if family:
        return style(family), True
    plain = style("hermes")
    # A template that cannot write the hard call faithfully may still write an easy one.
    for call in samples.HARD_CALL, samples.WRITE:
        try:
            text = endings.before_stop(plain.written(ASKED, samples.calling(call)))
        except InvalidRequest:
            continue
        for family in FAMILIES:
            grammar = Grammar(FAMILIES[family].format(family, mentioned), symbols)
            reply = Parser(grammar, Writer(), ASKED, text).finish(cut=False)[1]
            if not reply.content and list(map(meaning, reply.tool_calls)) == [meaning(call)]:
                return style(family), True
    return plain, False


def meaning(call: ToolCall) -> tuple[str, object]:
    return call.name, call.parsed_arguments()
