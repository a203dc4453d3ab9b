"""The reply formats: each is a small map of the sections that a reply passes through."""

from collections.abc import Callable, Mapping
from typing import Literal

from msgspec import Struct

from gateway_service.codec.replies import calls
from gateway_service.codec.replies.cursor import Call, Cursor

Place = Literal["start", "body", "reasoning", "draft", "content", "call", "raw"]
"""A draft is reasoning from a call's opener on."""
CallReader = Callable[[Cursor], list[Call]]


class Section(Struct, frozen=True):
    exits: Mapping[str, Place]
    """Where each marker leads. One that leads to `call` is the start of that call."""
    otherwise: Place | None = None
    """Set where a section holds no text: it leads here unless a marker comes first."""


class Thinking(Struct, frozen=True):
    name: str
    open: str
    close: str


class Format(Struct, frozen=True, kw_only=True):
    name: str
    read: CallReader
    sections: Mapping[Place, Section]
    after_call: Place
    thinking: Thinking | None = None
    message_end: str = ""
    header_ends: tuple[str, ...] = ()
    """Both are set where a reply is a series of messages."""

    @property
    def has_reasoning(self) -> bool:
        return "reasoning" in self.sections["start"].exits.values()


class Inline(Struct, frozen=True):
    """Reasoning comes first, between two markers; calls stand in the text."""

    read: CallReader
    opener: str
    leading: tuple[str, ...] = ()
    """Markers that open a call only before any text."""
    headers: tuple[str, ...] = ()
    """What a model writes first where the prompt has not opened its turn."""

    def format(self, name: str, thinking: Thinking | None) -> Format:
        first: dict[str, Place] = {thinking.open: "reasoning", thinking.close: "body"} if thinking else {}
        closing: dict[str, Place] = {thinking.close: "body"} if thinking else {}
        sections: dict[Place, Section] = {
            "start": Section(first | dict.fromkeys(self.headers, "start"), "body"),
            "reasoning": Section(closing | {self.opener: "draft"}),
            "draft": Section(closing),
            "body": Section(dict.fromkeys(self.leading, "call"), "content"),
            "content": Section({self.opener: "call"}),
        }
        name = f"{name}+{thinking.name}" if thinking else name
        return Format(name=name, read=self.read, sections=sections, after_call="body", thinking=thinking)


class Headed(Struct, frozen=True):
    """A reply is a series of messages, whose headers say what they hold. Any other header is a call's."""

    read: CallReader
    start: str
    end: str
    reasoning: str
    content: tuple[str, ...]
    header_ends: tuple[str, ...] = ("<|message|>",)

    def format(self, name: str, thinking: Thinking | None) -> Format:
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


THINKING = {
    thinking.name: thinking
    for thinking in [
        Thinking("think", "<think>", "</think>"),
        Thinking("bracket_think", "[THINK]", "[/THINK]"),
        Thinking("thought_channel", "<|channel>thought", "<channel|>"),
    ]
}

_HARMONY_TEXT = ["final", "commentary", "final <|constrain|>json", "final <|constrain|>JSON", "final json"]

FAMILIES: dict[str, Inline | Headed] = {
    "hermes": Inline(calls.hermes, "<tool_call>"),
    "qwen_xml": Inline(calls.qwen_xml, "<tool_call>"),
    "glm": Inline(calls.glm, "<tool_call>"),
    "llama3": Inline(calls.llama3, "<|python_tag|>", ('{"name"', '{"type"')),
    "deepseek": Inline(calls.deepseek, calls.deepseek_token("tool calls begin")),
    "dsml": Inline(calls.dsml, f"<{calls.DSML} calls>"),
    "mistral": Inline(calls.mistral, "[TOOL_CALLS]"),
    "gemma": Inline(calls.gemma, "<|tool_call>", headers=("<|turn>model",)),
    "olmo": Inline(calls.olmo, "<function_calls>"),
    "pythonic": Inline(calls.pythonic, "<|tool_call_start|>"),
    "pythonic_raw": Inline(calls.pythonic_raw, "<|tool_call_start|>"),
    "harmony": Headed(
        calls.harmony,
        start="<|start|>assistant",
        end="<|end|>",
        reasoning="<|channel|>analysis<|message|>",
        content=tuple(f"<|channel|>{channel}<|message|>" for channel in _HARMONY_TEXT),
    ),
    "muse": Headed(
        calls.muse,
        start="<|start|>assistant",
        end="<|eom|>",
        reasoning="to=self<|message|>",
        content=("to=user<|message|>", "to=commentary<|message|>", "<|message|>"),
    ),
    "inkling": Headed(
        calls.inkling,
        start="<|message_model|>",
        end="<|end_message|>",
        reasoning="<|content_thinking|>",
        content=("<|content_text|>",),
        header_ends=("<|content_thinking|>", "<|content_text|>", "<|content_invoke_tool_json|>"),
    ),
}
