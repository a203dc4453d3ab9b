"""How a template ends a reply, and so where sampling stops."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from gateway_service.codec.template import probes
from gateway_service.codec.template.probes import FOLLOW_UP, QUESTION, SENTINEL
from gateway_service.codec.template.rendering import Renderer
from gateway_service.codec.tokens.tokenizer import Tokenizer
from gateway_service.core.conversation import Conversation, Message, ToolCall
from gateway_service.errors import InvalidRequest


class Ending(Struct, frozen=True):
    closers: str
    """What the model itself writes between the sentinel and its stop token."""
    stop: int | None
    """None where nothing ends a reply but the next message."""
    boundary: int | None
    """What follows the closers in mid-conversation: the stop token, a stand-in for it, or a role's opener."""
    varied: re.Pattern[str] | None = None
    """A call's closers with any name, id and whitespace."""

    def rest(self, text: str) -> str | None:
        """What follows the closers. None if the text does not start with them."""
        if self.varied and self.stop is not None and (found := self.varied.match(text)):
            return text[found.end() :]
        return text[len(self.closers) :] if text.startswith(self.closers) else None


def stub(calls: Sequence[ToolCall] = ()) -> Message:
    """Stands for a recorded reply in a render, with the sentinel as near to its end as can be."""
    if not calls:
        return Message("assistant", SENTINEL)
    bare = [replace(call, arguments="{}") for call in calls[:-1]]
    return probes.calling(*bare, replace(calls[-1], arguments=f'{{"text": "{SENTINEL}"}}'))


class Endings:
    def __init__(self, renderer: Renderer, tokenizer: Tokenizer, eos_ids: Collection[int]) -> None:
        self._renderer = renderer
        self._tokenizer = tokenizer
        self._eos_ids = eos_ids
        self.text = self._probe(stub(), FOLLOW_UP)
        self.call = self._probe(stub([replace(probes.WRITE, own_id="123456789")]), probes.WRITTEN)
        both = self.text, self.call
        self.openers = {one.boundary for one in both if one.stop is None and one.boundary is not None}
        """Stop tokens that belong to the next message, which the model can only guess."""
        self.stop_ids = tuple(
            sorted({*eos_ids, *self.openers, *(one.stop for one in both if one.stop is not None)})
        )

    def leading_token(self, text: str, at: int = 0) -> int | None:
        token = self._tokenizer.control.match(text, at)
        return self._tokenizer.control_ids[token[0]] if token else None

    def before_stop(self, text: str) -> str:
        """As much of a text as a model could sample."""
        tokens = self._tokenizer.control.finditer(text)
        stop = next(
            (token for token in tokens if self._tokenizer.control_ids[token[0]] in self.stop_ids), None
        )
        return text[: stop.start()] if stop else text

    def _probe(self, reply: Message, following: Message) -> Ending:
        last = self._after_sentinel([reply], prompt=False)
        middle = self._after_sentinel([reply, following], prompt=True)
        ids = self._tokenizer.control_ids
        tokens = list(self._tokenizer.control.finditer(last))
        # A model's files may name no token that ends a turn: then a text's ending tells which it is.
        if reply.tool_calls:
            stops = [token for token in tokens if ids[token[0]] in (*self._eos_ids, self.text.stop)]
        else:
            kept = [token for token in tokens if middle.startswith(last[: token.end()])]
            stops = [token for token in kept if ids[token[0]] in self._eos_ids] or tokens
        closers, stop = last, None
        if stops:
            closers, stop = last[: stops[0].start()], ids[stops[0][0]]
        ending = Ending(closers, stop, None, _varied(closers) if reply.tool_calls else None)
        if reply.tool_calls and middle and ending.rest(middle) is None:
            # Nothing ends a call, and the stop token was that of a remark which closes each prompt.
            opener = next((token for token in tokens if token.start() < len(closers)), None)
            if (
                opener
                and middle.startswith(last[: opener.end()])
                and opener[0] in self._renderer.capabilities.between_turns
            ):
                ending = Ending(last[: opener.start()], None, None)
        boundary = self.leading_token(ending.rest(middle) or "")
        is_open = ending.stop is None and boundary is None and ending.rest(middle) is not None
        if is_open and tokens and not last[tokens[-1].end() :].strip():
            # No token follows the call's own last one, so nothing else could stop the model.
            closers, stop = last[: tokens[-1].start()], ids[tokens[-1][0]]
            return Ending(closers, stop, stop, _varied(closers))
        return replace(ending, boundary=boundary)

    def _after_sentinel(self, messages: list[Message], *, prompt: bool) -> str:
        with suppress(InvalidRequest):
            conversation = Conversation(messages=[QUESTION, *messages], tools=probes.TOOLS)
            return self._renderer.render(conversation, prompt=prompt).text.partition(SENTINEL)[2]
        return ""


def _varied(closers: str) -> re.Pattern[str]:
    parts = re.split(rf"({probes.WRITE.name}|\d+)", closers)
    fixed = (r"\s*".join(map(re.escape, "".join(part.split()))) for part in parts[::2])
    return re.compile(r"""\s*[^\s<>"'(){}\[\]=,]+\s*""".join(fixed) + r"\s*")
