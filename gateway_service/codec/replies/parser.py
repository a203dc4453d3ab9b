"""One reply, from sampled ids to a message."""

import json
import re
import secrets
from collections.abc import Sequence
from typing import Any

from gateway_service.codec.replies.cursor import Call, Cursor
from gateway_service.codec.replies.grammar import Grammar
from gateway_service.codec.replies.scanner import Scanner, TextCollector
from gateway_service.codec.replies.stops import Stops
from gateway_service.codec.strings import map_strings
from gateway_service.codec.tokens.symbols import Decoder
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
        grammar = grammar.for_tools(conversation.tools)
        self._collector = collector
        self._conversation = conversation
        self._decoder = Decoder(grammar.symbols)
        self._calls = Calls(grammar, conversation)
        may_call = conversation.tools.schemas and conversation.tool_choice != "none"
        self.scanner = Scanner(grammar, collector, self._calls if may_call else None)
        if reply_prefix:
            self.scanner.feed(grammar.symbols.encode(reply_prefix))
        if conversation.prefill:
            self.scanner.pass_prefill()
        self._stops = Stops(stop, grammar, self.scanner.place) if stop else None

    @property
    def stop_string(self) -> str | None:
        """The stop string that has ended the answer. One in reasoning ends nothing."""
        return self._stops.found if self._stops else None

    @property
    def is_undecided(self) -> bool:
        """Whether the reply so far may end inside a stop string, or inside a marker that bears on one."""
        return self._stops is not None and (self._stops.is_undecided or self._decoder.in_character)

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
        if place == "raw" or (place != "reasoning" and not self._calls.made):
            collector.close()
        message = Message(
            "assistant", collector.text("content"), collector.text("reasoning"), tuple(self._calls.made)
        )
        return collector.take_deltas(), message


class Calls:
    """The calls of one reply, as far as its request allows them."""

    def __init__(self, grammar: Grammar, conversation: Conversation) -> None:
        self.made: list[ToolCall] = []
        self._grammar = grammar
        self._conversation = conversation

    def read(self, cursor: Cursor) -> list[Call]:
        cursor.tools = self._conversation.tools
        try:
            return self._grammar.format.read(cursor)
        except (ValueError, RecursionError):
            return []

    def accept(self, calls: list[Call]) -> bool:
        conversation = self._conversation
        try:
            made = [self._tool_call(*call) for call in calls]
        except (ValueError, RecursionError, InvalidRequest):
            return False
        too_many = not conversation.parallel_calls and len(self.made) + len(made) > 1
        wrong_tool = any(conversation.forced_tool not in (None, call.name) for call in made)
        if not made or too_many or wrong_tool:
            return False
        self.made += made
        return True

    def _tool_call(self, name: str, arguments: dict[str, Any], own_id: str) -> ToolCall:
        # What an agent could not send back must not be handed to it as a call.
        limit_depth(arguments, "arguments")
        name, arguments = map_strings([name, arguments], self._grammar.symbols.spell)
        text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        if not name or SURROGATE.search(name + text):
            raise ValueError("a call needs a name, and whole characters")
        return ToolCall(f"call_{secrets.token_hex(12)}", name, text, own_id)
