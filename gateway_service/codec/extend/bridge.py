"""From the ids that a reply really ended on to the next prompt."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate

from msgspec import Struct

from gateway_service.codec.replies.style import ASKED, Style
from gateway_service.codec.template.endings import Endings
from gateway_service.codec.tokens.tokenizer import Tokenizer
from gateway_service.core.checkpoints import checkpoint


class Bridge(Struct, frozen=True):
    text: str
    has_first_id: bool = False
    """The text starts with the token that the model has sampled, or that its stop token stands for."""
    drops_last_id: bool = False


class BridgeBuilder:
    def __init__(self, tokenizer: Tokenizer, endings: Endings, style: Style) -> None:
        self._pieces = tokenizer.pieces
        self._endings = endings
        self._style = style

    def join(
        self, after_sentinel: str, reply_prefix: str, sampled: Sequence[int], *, called: bool, added: str = ""
    ) -> Bridge | None:
        """None where the template does not end the reply in the way that it was seen to, or cannot end it."""
        endings = self._endings
        ending = endings.call if called else endings.text
        if (rest := ending.rest(after_sentinel)) is None:
            return None
        boundary = endings.leading_token(rest)
        last = sampled[-1] if sampled else None
        if ending.stop is not None and (boundary is None or boundary not in (ending.stop, ending.boundary)):
            return None
        # Where each message has its own end, that of a malformed call has closed it too.
        call_stop = endings.call.stop if self._style.format.message_end else None
        if added and last in endings.stop_ids:
            return None
        if last is not None and last in (boundary, ending.stop, call_stop):
            return Bridge(rest, has_first_id=True)
        if last in endings.openers:
            return Bridge(rest, drops_last_id=True)
        if self._style.ends_in_header(reply_prefix, sampled, ending.closers):
            return None
        closers = ending.closers
        if called:
            # A call is whole or it would not count as one, so only whitespace can be missing after it.
            closers = closers.removeprefix(closers.rstrip())
        elif self._ends_in_reasoning(reply_prefix, sampled):
            return Bridge(self._missing(self._style.reasoning_end, sampled) + added + closers + rest)
        if added:
            return Bridge(added + closers + rest)
        return Bridge(self._missing(closers, sampled) + rest)

    def _ends_in_reasoning(self, reply_prefix: str, sampled: Sequence[int]) -> bool:
        parser = self._style.parser(ASKED, reply_prefix)
        parser.feed(sampled)
        return parser.scanner.in_reasoning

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


def beyond_stop_string(added: str, stop_string: str, sampled_text: str) -> str:
    """An agent may put back the stop string that was kept from it. The sampled ids hold that already."""
    word = stop_string.strip()
    if not word or not added.lstrip().startswith(word):
        return added
    rest = added.lstrip().removeprefix(word)
    # The last token can reach past the stop string.
    overhang = sampled_text.rpartition(word)[2]
    return "" if overhang.startswith(rest) else rest.removeprefix(overhang)


def follow(tokenizer: Tokenizer, fresh: list[int], turns: Sequence[Sequence[int]]) -> tuple[int, list[int]]:
    """How many of the leading turns `fresh` extends as text, whichever ids spell it, and the rest of it."""
    pieces = _pieces(tokenizer, fresh)
    text, ends = b"".join(pieces), [0]
    for turn in turns:
        checkpoint()
        recorded = b"".join(_pieces(tokenizer, turn))
        if not text.startswith(recorded, ends[-1]):
            break
        ends.append(ends[-1] + len(recorded))
    starts = [0, *accumulate(map(len, pieces))]
    for count in range(len(ends) - 1, 0, -1):
        # A turn that was cut short may end inside one of the fresh tokens, or even inside a character.
        index = bisect_left(starts, ends[count])
        try:
            remainder = text[ends[count] : starts[index]].decode()
        except UnicodeDecodeError:
            continue
        return count, (tokenizer.encode(remainder, inside=True) if remainder else []) + fresh[index:]
    return 0, fresh


def _pieces(tokenizer: Tokenizer, ids: Sequence[int]) -> list[bytes]:
    # No text holds the byte 0xFF, so a control token never equals its spelling.
    control, pieces = set(tokenizer.control_ids.values()), tokenizer.pieces
    return [b"\xff%d\xff" % token if token in control else pieces[token] for token in ids]
