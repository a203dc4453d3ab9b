"""How a template writes a reply, and the parsers that read one."""

import re
from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from gateway_service.codec.replies.formats import Format
from gateway_service.codec.replies.grammar import Grammar
from gateway_service.codec.replies.parser import Parser
from gateway_service.codec.replies.patterns import shared_units, units
from gateway_service.codec.replies.scanner import TextCollector
from gateway_service.codec.template import probes
from gateway_service.codec.template.probes import SENTINEL
from gateway_service.codec.template.rendering import Renderer
from gateway_service.codec.tokens.symbols import Decoder
from gateway_service.core.conversation import Conversation, Message
from gateway_service.errors import InvalidRequest

ASKED = Conversation(messages=[probes.QUESTION], tools=probes.TOOLS)
LONGEST_REPLY_PREFIX = 64


class Style:
    def __init__(self, renderer: Renderer, grammar: Grammar, closers: str) -> None:
        self.format: Format = grammar.format
        self._renderer = renderer
        self._grammar = grammar
        thinking = self.format.thinking
        opened, closed = map(re.escape, (thinking.open, thinking.close)) if thinking else ("(?!)", "(?!)")
        # A closer of several markers may be no more than the end of a turn and the start of the next.
        alone = closed if thinking and len(units(thinking.close)) == 1 else "(?!)"
        self._reply_prefix = re.compile(rf"(?:{opened}\s*(?:{closed}\s*)?|{alone}\s*)\Z")
        self._leaves_last_open = False
        """The template takes a last reply for one that is still being written, inside its reasoning."""
        if thinking and thinking.open in (answer := self.probe(probes.ANSWER)):
            self._leaves_last_open = thinking.close not in answer
        spoken = (
            self.probe(Message("assistant", SENTINEL, tool_calls=calls)) for calls in ((), (probes.WRITE,))
        )
        leads = {self._lead(text.partition(SENTINEL)[0]) for text in spoken}
        self._leads = sorted(filter(str.isspace, leads), key=len, reverse=True)
        self._trail = closers if closers.isspace() else ""
        thought = self.probe(replace(probes.THOUGHT, reasoning=SENTINEL)).partition(SENTINEL)[2]
        self.reasoning_end = thought.partition(probes.THOUGHT.text)[0] or (thinking.close if thinking else "")
        """What stands between reasoning and text."""

    def parser(self, conversation: Conversation, reply_prefix: str, stop: Sequence[str] = ()) -> Parser:
        if not self._renderer.capabilities.parallel_calls:
            # The template would refuse the agent's next request.
            conversation = replace(conversation, parallel_calls=False)
        return Parser(
            self._grammar, TextCollector(self._leads, self._trail), conversation, reply_prefix, stop
        )

    def reply_prefix(self, prompt: str) -> str:
        """The part of a prompt that is already reply: reasoning that the template opens, or skips."""
        found = self._reply_prefix.search(prompt, max(0, len(prompt) - LONGEST_REPLY_PREFIX))
        return found[0] if found else ""

    def ends_in_header(self, reply_prefix: str, sampled: Sequence[int], closers: str) -> bool:
        """Whether a reply breaks off before a message's text, and not where `closers` would end it."""
        end, symbols = self.format.message_end, self._grammar.symbols
        if not end or not sampled:
            return False
        text = symbols.encode(reply_prefix) + Decoder(symbols).feed(sampled)
        _, ended, message = text.rpartition(symbols.literal(end))
        if ended and not message:
            return not closers.endswith(end)
        return not any(symbols.literal(marker) in message for marker in self.format.header_ends)

    def _lead(self, before_text: str) -> str:
        rest = self.past_reasoning(before_text)
        return rest if rest == before_text else rest.lstrip("\n")

    def past_reasoning(self, text: str) -> str:
        """A reply's text without the reasoning at its start."""
        thinking = self.format.thinking
        if not thinking or not text.lstrip().startswith((thinking.open, thinking.close)):
            return text
        return text.partition(thinking.close)[2]

    def written(self, conversation: Conversation, reply: Message) -> str:
        """The template's own text for a reply to the conversation, from its prefix on."""
        following = []
        if self._leaves_last_open:
            following = [probes.result(call, "Done.") for call in reply.tool_calls] or [probes.FOLLOW_UP]
        return self._written(conversation, [reply, *following])

    def _written(self, conversation: Conversation, messages: list[Message]) -> str:
        render = self._renderer.render
        prompt = render(conversation).text
        prompt = prompt.removesuffix(self.reply_prefix(prompt))
        text = render(replace(conversation, messages=[*conversation.messages, *messages]), prompt=False).text
        if text.startswith(prompt):
            return text[len(prompt) :]
        # The template has rewritten what came earlier, so the reply is found by the last message.
        last = conversation.messages[-1].text
        after_last, reply_on = prompt.rpartition(last)[2], text.rpartition(last)[2]
        opening = prompt.removeprefix(render(conversation, prompt=False).text).strip()
        if opening and opening in reply_on:
            before, _, reply = reply_on.partition(opening)
            if "".join(after_last.split()).startswith("".join(before.split())):
                return reply
        return reply_on[len(shared_units(after_last, reply_on)) :]

    def probe(self, reply: Message, asked: Conversation = ASKED) -> str:
        """The text for a reply to the probing question; empty if the template refuses it."""
        with suppress(InvalidRequest):
            return self.written(asked, reply)
        return ""
