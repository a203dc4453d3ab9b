"""One reply, from sampled ids to a message."""

import json
import re
import secrets
from collections.abc import Sequence
from typing import Any

from gateway_service.codec.replies.cursor import Cursor
from gateway_service.codec.replies.scanner import Grammar, Scanner, TextCollector
from gateway_service.codec.strings import map_strings
from gateway_service.codec.tokens.symbols import Decoder, Symbols
from gateway_service.core.conversation import Conversation, Delta, Message, ToolCall
from gateway_service.core.decoding import limit_depth
from gateway_service.errors import InvalidRequest

SURROGATE = re.compile("[\ud800-\udfff]")


class Parser:
    """The deltas of `feed` and `finish` add up to the message's reasoning and content.

    A call that the request does not allow is treated as a malformed one: it comes back as raw text.
    """

    def __init__(
        self,
        grammar: Grammar,
        collector: TextCollector,
        conversation: Conversation,
        reply_prefix: str,
        stop: Sequence[str] = (),
    ) -> None:
        self.malformed = False
        """Whether a call came back as raw text."""
        self._grammar = grammar
        self._collector = collector
        self._conversation = conversation
        self._decoder = Decoder(grammar.symbols)
        self._stops = Stops(stop, grammar.symbols) if stop else None
        self._calls: list[ToolCall] = []
        may_call = conversation.tools.schemas and conversation.tool_choice != "none"
        self.scanner = Scanner(grammar, collector, self._read_calls if may_call else None)
        if reply_prefix:
            self.scanner.feed(grammar.symbols.encode(reply_prefix))
        if conversation.prefill:
            self.scanner.pass_prefill()

    @property
    def stop_string(self) -> str | None:
        return self._stops.found if self._stops else None

    def feed(self, ids: Sequence[int]) -> list[Delta]:
        text = self._decoder.feed(ids)
        self.scanner.feed(self._stops.feed(text) if self._stops else text)
        return self._collector.take_deltas()

    def finish(self, *, cut: bool) -> tuple[list[Delta], Message]:
        """`cut` says that the token cap ended the reply: half a character or header is then left out."""
        text = "" if cut else self._decoder.flush()
        self.scanner.feed(self._stops.feed(text, final=True) if self._stops else text)
        self.scanner.finish(cut=cut)
        collector, place = self._collector, self.scanner.place
        self.malformed = place == "raw" and bool(self._conversation.tools.schemas)
        if place == "raw" or (place != "reasoning" and not self._calls):
            collector.close()
        message = Message(
            "assistant", collector.text("content"), collector.text("reasoning"), tuple(self._calls)
        )
        return collector.take_deltas(), message

    def _read_calls(self, cursor: Cursor) -> bool:
        conversation = self._conversation
        cursor.tools = conversation.tools
        try:
            calls = [
                self._tool_call(name, arguments) for name, arguments in self._grammar.format.read(cursor)
            ]
        except (ValueError, RecursionError, InvalidRequest):
            return False
        too_many = not conversation.parallel_calls and len(self._calls) + len(calls) > 1
        wrong_tool = any(conversation.forced_tool not in (None, call.name) for call in calls)
        if not calls or too_many or wrong_tool:
            return False
        self._calls += calls
        return True

    def _tool_call(self, name: str, arguments: dict[str, Any]) -> ToolCall:
        # What an agent could not send back must not be handed to it as a call.
        limit_depth(arguments, "arguments")
        name, arguments = map_strings([name, arguments], self._grammar.symbols.spell)
        text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        if not name or SURROGATE.search(name + text):
            raise ValueError("a call needs a name, and whole characters")
        return ToolCall(f"call_{secrets.token_hex(12)}", name, text)


class Stops:
    """Passes text on up to the first stop string to be completed."""

    def __init__(self, stop: Sequence[str], symbols: Symbols) -> None:
        self.found: str | None = None
        self._strings = {
            form: string for string in stop if string for form in (string, symbols.encode(string))
        }
        self._undecided = ""

    def feed(self, text: str, *, final: bool = False) -> str:
        if self.found is not None:
            return ""
        text = self._undecided + text
        hits = [(at + len(form), at, form) for form in self._strings if (at := text.find(form)) >= 0]
        if hits:
            _, start, form = min(hits)
            self.found = self._strings[form]
            return text[:start]
        if final:
            return text
        end = min((_begins(text, form) for form in self._strings), default=len(text))
        self._undecided = text[end:]
        return text[:end]


def _begins(text: str, string: str) -> int:
    """From where on the text may yet grow into the string; its length if nowhere."""
    at = max(0, len(text) - len(string))
    while (at := text.find(string[0], at)) >= 0:
        if string.startswith(text[at:]):
            return at
        at += 1
    return len(text)
