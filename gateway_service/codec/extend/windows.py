"""What a template writes after a recorded reply, from as short a render as gives the same text."""

from collections.abc import Sequence
from contextlib import suppress
from enum import IntEnum
from functools import lru_cache

import msgspec
from msgspec.structs import replace

from gateway_service.codec.template import images, probes
from gateway_service.codec.template.endings import stub
from gateway_service.codec.template.probes import SENTINEL
from gateway_service.codec.template.rendering import Render, Renderer
from gateway_service.core.conversation import NO_TOOLS, Conversation, Message
from gateway_service.errors import InvalidRequest

LONGEST_PROBED_KWARGS = 4096
# An agent may write replies of its own among the new messages.
WITH_OWN_REPLIES = [
    [probes.ANSWER, probes.FOLLOW_UP, probes.THOUGHT, probes.QUESTION],
    [probes.ANSWER, probes.FOLLOW_UP, probes.calling(probes.READ), probes.FOUND],
    [probes.calling(probes.WRITE), probes.WRITTEN, probes.calling(probes.READ), probes.FOUND],
    [probes.calling(probes.WRITE), probes.WRITTEN, probes.THOUGHT, probes.FOLLOW_UP],
]


class Reach(IntEnum):
    """How much comes before the reply in a render."""

    WINDOW = 0
    """The system prompt and the last user message, where switches such as `/no_think` stand."""
    TOOLS = 1
    HISTORY = 2


class Windows:
    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer
        self._probed = lru_cache(maxsize=64)(self._probe)

    def reach(self, conversation: Conversation, first_new: int) -> Reach:
        kwargs = msgspec.json.encode(self._renderer.checked_kwargs(conversation))
        if len(kwargs) > LONGEST_PROBED_KWARGS:
            return Reach.HISTORY
        new = conversation.messages[first_new:]
        own_replies = any(message.role == "assistant" for message in new)
        return self._probed(kwargs, own_replies, any(message.images for message in new))

    def after(self, conversation: Conversation, first_new: int, reply: Message) -> Render | None:
        """The text after the sentinel in `reply`, a stub. None if the template does not show it once."""
        reach = self.reach(conversation, first_new)
        if reach is not Reach.HISTORY:
            # A template may refuse a window and still take the whole conversation.
            with suppress(InvalidRequest):
                return self._render(conversation, first_new, reply, reach)
        return self._render(conversation, first_new, reply, Reach.HISTORY)

    def _render(
        self, conversation: Conversation, first_new: int, reply: Message, reach: Reach
    ) -> Render | None:
        messages = conversation.messages
        before = messages[: first_new - 1] if reach is Reach.HISTORY else _window(messages, first_new - 1)
        tools = NO_TOOLS if reach is Reach.WINDOW else conversation.tools
        shortened = replace(conversation, messages=[*before, reply, *messages[first_new:]], tools=tools)
        render = self._renderer.render(shortened, first_new=len(before) + 1)
        _, *after = render.text.split(SENTINEL)
        if len(after) != 1:
            return None
        if render.images and after[0].count(self._renderer.image_support.placeholder) != len(render.images):
            return None
        return replace(render, text=after[0])

    def _probe(self, kwargs: bytes, own_replies: bool, with_images: bool) -> Reach:
        base = Conversation(messages=(), tools=probes.TOOLS, template_kwargs=msgspec.json.decode(kwargs))
        reach = Reach.WINDOW
        continuations = [*probes.CONTINUATIONS.values(), *(WITH_OWN_REPLIES if own_replies else ())]
        earlier = probes.HISTORY
        if with_images:
            # A template may number them.
            continuations += images.CONTINUATIONS.values()
            earlier = images.HISTORY
        for continuation in continuations:
            # The reply follows a user's message, then a tool's result.
            for history in earlier, earlier[:4]:
                conversation = replace(base, messages=[*history, *continuation])
                whole = self._try(conversation, len(history) + 1, Reach.HISTORY)
                while (
                    whole
                    and reach < Reach.HISTORY
                    and self._try(conversation, len(history) + 1, reach) != whole
                ):
                    reach = Reach(reach + 1)
        if reach is not Reach.HISTORY and self._has_lasting_switch(base, reach):
            return Reach.HISTORY
        return reach

    def _has_lasting_switch(self, base: Conversation, reach: Reach) -> bool:
        """Whether one of the template's own words, in a message before the window, changes what follows."""

        def after(word: str, reach: Reach) -> Render | None:
            history = probes.history_saying(word)
            messages = [*history, *probes.CONTINUATIONS["tool result, then user"]]
            return self._try(replace(base, messages=messages), len(history) + 1, reach)

        short = after("", reach)
        words = self._renderer.template.words
        return short is not None and any(after(word, Reach.HISTORY) not in (None, short) for word in words)

    def _try(self, conversation: Conversation, first_new: int, reach: Reach) -> Render | None:
        with suppress(InvalidRequest):
            return self._render(
                conversation, first_new, stub(conversation.messages[first_new - 1].tool_calls), reach
            )
        return None


def _window(messages: Sequence[Message], end: int) -> Sequence[Message]:
    start = next((index for index in range(end) if messages[index].role != "system"), end)
    last_user = next((index for index in range(end - 1, -1, -1) if messages[index].role == "user"), None)
    return [*messages[:start], probes.QUESTION if last_user is None else messages[last_user]]
