"""Joins what a template writes after a reply to the ids that the model really ended on."""

from collections.abc import Sequence

from msgspec import Struct

from gateway_service.codec.endings import Endings
from gateway_service.codec.replies.style import ASKED, Style
from gateway_service.codec.tokens.tokenizer import Tokenizer


class Joint(Struct, frozen=True):
    text: str
    has_first_id: bool = False
    """The text starts with the token that the model has sampled, or that its stop token stands for."""
    drops_last_id: bool = False


class Joints:
    def __init__(self, tokenizer: Tokenizer, endings: Endings, style: Style) -> None:
        self._pieces = tokenizer.pieces
        self._endings = endings
        self._style = style

    def join(self, after_mark: str, opening: str, sampled: Sequence[int], *, called: bool) -> Joint | None:
        """None where the template does not end the reply in the way that it was seen to, or cannot end it."""
        endings = self._endings
        ending = endings.call if called else endings.text
        if not after_mark.startswith(ending.closers):
            return None
        rest = after_mark[len(ending.closers) :]
        boundary, last = endings.leading_token(rest), sampled[-1] if sampled else None
        if ending.stop is not None and (boundary is None or boundary not in (ending.stop, ending.boundary)):
            return None
        # Where each message has its own end, that of a malformed call has closed it too.
        call_stop = endings.call.stop if self._style.format.message_end else None
        if last is not None and last in (boundary, ending.stop, call_stop):
            return Joint(rest, has_first_id=True)
        if last in endings.openers:
            return Joint(rest, drops_last_id=True)
        if self._style.ends_in_header(opening, sampled, ending.closers):
            return None
        # A call is whole or it would not count as one, so only whitespace can be missing after it.
        closers = ending.closers[len(ending.closers.rstrip()) :] if called else ending.closers
        if not called and self._ends_in_reasoning(opening, sampled):
            return Joint(self._missing(self._style.reasoning_end, sampled) + closers + rest)
        return Joint(self._missing(closers, sampled) + rest)

    def _ends_in_reasoning(self, opening: str, sampled: Sequence[int]) -> bool:
        parser = self._style.parser(ASKED, opening)
        parser.feed(sampled)
        return parser.scanner.place == "reasoning"

    def _missing(self, closers: str, sampled: Sequence[int]) -> str:
        """The part of the closers that the model has not written yet."""
        ids = [token for token in sampled[-len(closers) - 1 :] if token not in self._endings.stop_ids]
        written = self._pieces.join(ids).decode(errors="replace")
        return next(
            closers[size:] for size in range(len(closers), -1, -1) if _ends_on(written, closers, size)
        )


def _ends_on(written: str, closers: str, size: int) -> bool:
    # A marker is never continued from its middle: the rest would be text, and not its token.
    return written.endswith(closers[:size]) and (size == len(closers) or not closers[:size].strip())
