"""The reply formats: each is a small map of the sections that a reply passes through."""

import re
from collections.abc import Callable, Mapping
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from gateway_service.codec.replies.cursor import Call, Cursor
from gateway_service.codec.replies.patterns import TAG, units
from gateway_service.codec.replies.reader import Reader
from gateway_service.codec.template.syntax import SLOT, Syntax

Place = Literal["start", "body", "reasoning", "draft", "content", "call", "raw"]
"""A draft is reasoning from a call's opener on."""
CallReader = Callable[[Cursor], list[Call]]
Encode = Callable[[str], str]
# A plain word that is shorter is too common to open calls by itself.
SHORTEST_OPENER = 8
# Not where the name is a key, since almost any answer in JSON would pass for such a call.
_GUESSED = re.compile(r'(?![\[\s]*\{\s*"\$name)[\[{]')


class Section(Struct, frozen=True):
    exits: Mapping[str, Place]
    """Where each marker leads. One that leads to `call` is the start of that call.

    One that holds `$name` stands for a marker for each tool.
    """
    otherwise: Place | None = None
    """Set where a section holds no text: it leads here unless a marker comes first."""


class Thinking(Struct, frozen=True):
    name: str
    open: str
    close: str


class Frame(Struct, frozen=True):
    """What a template writes around reasoning and around text."""

    thinking: Thinking | None = None
    text_open: str = ""
    text_close: str = ""


class Format(Struct, frozen=True, kw_only=True):
    name: str
    read: CallReader
    sections: Mapping[Place, Section]
    after_call: Place
    thinking: Thinking | None = None
    syntax: Syntax | None = None
    guess: str = ""
    """A bracket that opens calls at the start of an answer, and is text if none follows."""
    is_unmarked: bool = False
    """Only a tool's name opens a call, so text may hold the like of one."""
    message_end: str = ""
    header_ends: tuple[str, ...] = ()
    """Both are set where a reply is a series of messages."""

    @property
    def has_reasoning(self) -> bool:
        return "reasoning" in self.sections["start"].exits.values()


class Inline(Struct, frozen=True):
    """Reasoning comes first, between two markers; calls stand in the text."""

    syntax: Syntax
    leading: tuple[str, ...] = ()
    """Markers that open a call only before any text."""
    headers: tuple[str, ...] = ()
    """What a model writes first where the prompt has not opened its turn."""

    def format(self, name: str, frame: Frame, encode: Encode) -> Format:
        reader = Reader(self.syntax, encode)
        opener = _opener(reader.syntax)
        guess = opener[0] if _GUESSED.match(opener) and not TAG.match(opener) else ""
        openers = {opener, (reader.syntax.after_text + opener).lstrip()}
        openers |= {_opener(replace(reader.syntax, open=other)) for other in reader.syntax.other_opens}
        headers = *self.headers, self.syntax.before_text.strip()
        format = _inline(name, reader, frame, openers, (*self.leading, *guess), headers)
        return replace(format, syntax=self.syntax, guess=guess, is_unmarked="$name" in opener)


class Declared(Struct, frozen=True):
    """As `Inline`, with a reader from elsewhere."""

    read: CallReader
    opener: str

    def format(self, name: str, frame: Frame, encode: Encode) -> Format:
        return _inline(name, self.read, frame, {self.opener})


def _opener(syntax: Syntax) -> str:
    """The shortest start of a block that text is unlikely to hold. It may take a tool's name."""
    lead, slot, after, *_ = SLOT.split((syntax.open + syntax.call).lstrip())
    if tag := TAG.search(lead):
        return lead[: tag.end()]
    if len(syntax.open.strip()) >= SHORTEST_OPENER:
        return syntax.open.strip()
    if (lead.startswith("<") and lead != "<") or slot != "name":
        return lead.strip() or after.strip()
    return f"{lead}$name{''.join(units(after)[:1])}"


def _inline(
    name: str,
    read: CallReader,
    frame: Frame,
    openers: set[str],
    leading: tuple[str, ...] = (),
    headers: tuple[str, ...] = (),
) -> Format:
    thinking = frame.thinking
    closing: dict[str, Place] = {thinking.close: "body"} if thinking else {}
    opening: dict[str, Place] = {thinking.open: "reasoning"} if thinking else {}
    sections: dict[Place, Section] = {
        "start": Section(opening | closing | _to("start", *headers), "body"),
        "reasoning": Section(_to("draft", *openers) | closing),
        "draft": Section(closing),
        "body": Section(_to("content", frame.text_open) | _to("call", *leading), "content"),
        "content": Section(_to("body", frame.text_close) | _to("call", *openers)),
    }
    name = f"{name}+{thinking.name}" if thinking else name
    return Format(name=name, read=read, sections=sections, after_call="body", thinking=thinking)


def _to(place: Place, *markers: str) -> dict[str, Place]:
    return dict.fromkeys(filter(None, markers), place)


class Headed(Struct, frozen=True):
    """A reply is a series of messages, whose headers say what they hold. Any other header is a call's."""

    read: CallReader
    start: str
    end: str
    reasoning: str
    content: tuple[str, ...]
    header_ends: tuple[str, ...] = ("<|message|>",)

    def format(self, name: str, frame: Frame, encode: Encode) -> Format:
        headers: dict[str, Place] = {self.start: "start", self.reasoning: "reasoning"}
        message = Section({self.end: "start"})
        sections: dict[Place, Section] = {
            "start": Section(headers | dict.fromkeys(self.content, "content"), "call"),
            "reasoning": message,
            "content": message,
        }
        return Format(
            name=name,
            read=self.read,
            sections=sections,
            after_call="start",
            message_end=self.end,
            header_ends=self.header_ends,
        )


Family = Inline | Headed | Declared


class Choice(Struct, frozen=True):
    name: str
    family: Family
    evidence: str = ""
    """What it was inferred from, where the template writes no call to prove it."""
    thinking: Thinking | None = None
    """In place of the template's."""
    misreads: bool = False
    """Some of the template's own replies are not read back."""
