"""How a template writes a reply, and the parsers that read one."""

import re
from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from gateway_service.codec.replies.formats import Format
from gateway_service.codec.replies.parser import Parser
from gateway_service.codec.replies.scanner import Grammar, Writer
from gateway_service.codec.strings import shared_start
from gateway_service.codec.template import probes
from gateway_service.codec.template.probes import MARK
from gateway_service.codec.template.rendering import Renderer
from gateway_service.codec.tokens.symbols import Decoder
from gateway_service.core.conversation import Conversation, Message
from gateway_service.errors import InvalidRequest

ASKED = Conversation(messages=[probes.QUESTION], tools=probes.TOOLS)
LONGEST_OPENING = 64


class Style:
    def __init__(self, renderer: Renderer, grammar: Grammar, closers: str) -> None:
        self.format: Format = grammar.format
        self._renderer = renderer
        self._grammar = grammar
        thinking = self.format.thinking
        opened, closed = map(re.escape, (thinking.open, thinking.close)) if thinking else ("(?!)", "(?!)")
        self._opening = re.compile(rf"(?:{opened}\s*(?:{closed}\s*)?|{closed}\s*)\Z")
        lead = self.sample(Message("assistant", MARK)).partition(MARK)[0]
        self._lead = lead if lead.isspace() else ""
        self._trail = closers if closers.isspace() else ""
        thought = self.sample(replace(probes.THOUGHT, reasoning=MARK)).partition(MARK)[2]
        self.reasoning_end = thought.partition(probes.THOUGHT.content)[0] or (
            thinking.close if thinking else ""
        )
        """What stands between reasoning and text."""

    def parser(self, conversation: Conversation, opening: str, stop: Sequence[str] = ()) -> Parser:
        if not self._renderer.dialect.parallel_calls:
            # The template would refuse the agent's next request.
            conversation = replace(conversation, parallel_calls=False)
        return Parser(self._grammar, Writer(self._lead, self._trail), conversation, opening, stop)

    def opening(self, prompt: str) -> str:
        """The part of a prompt that is already reply: reasoning that the template opens, or skips."""
        found = self._opening.search(prompt, max(0, len(prompt) - LONGEST_OPENING))
        return found[0] if found else ""

    def ends_in_header(self, opening: str, sampled: Sequence[int], closers: str) -> bool:
        """Whether a reply breaks off before a message's text, and not where `closers` would end it."""
        end, symbols = self.format.message_end, self._grammar.symbols
        if not end or not sampled:
            return False
        text = symbols.mark(opening) + Decoder(symbols).feed(sampled)
        _, ended, message = text.rpartition(symbols.literal(end))
        if ended and not message:
            return not closers.endswith(end)
        return not any(symbols.literal(marker) in message for marker in self.format.header_ends)

    def written(self, conversation: Conversation, reply: Message) -> str:
        """The template's own text for a reply to the conversation, from its opening on."""
        prompt = self._renderer.render(conversation).text
        prompt = prompt.removesuffix(self.opening(prompt))
        answered = replace(conversation, messages=[*conversation.messages, reply])
        text = self._renderer.render(answered, prompt=False).text
        if text.startswith(prompt):
            return text[len(prompt) :]
        # The template has rewritten what came earlier, so the reply is found by the last message.
        last = conversation.messages[-1].content
        after_last, reply_on = prompt.rpartition(last)[2], text.rpartition(last)[2]
        return reply_on[len(shared_start(after_last, reply_on)) :]

    def sample(self, reply: Message) -> str:
        """The text for a reply to the sample question; empty if the template refuses it."""
        with suppress(InvalidRequest):
            return self.written(ASKED, reply)
        return ""
