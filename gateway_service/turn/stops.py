"""An engine stops at a stop string wherever it stands. Only the reply's parser knows whether it counts."""

from collections.abc import Sequence

from msgspec.structs import replace

from gateway_service.codec import Codec
from gateway_service.codec.replies.parser import Parser
from gateway_service.engines.base import Generation

# A word such as `Observation:` seldom comes again, but a line break would cost a request for each line.
PLAIN_RESUMPTIONS = 2


class ReplyWatcher:
    """Asks for each rest so that the engine never samples past the stop string that ends the answer."""

    def __init__(self, codec: Codec, parser: Parser) -> None:
        """`parser` is the watcher's own: the agent's is fed at another pace."""
        self._codec, self._parser = codec, parser
        self._resumptions = 0

    def ends_with(self, ids: Sequence[int]) -> bool:
        self._parser.feed(ids)
        self._resumptions += 1
        return self._parser.stop_string is not None

    def narrow(self, rest: Generation) -> Generation:
        if self._parser.is_undecided:
            # The engine would not see a string whose start lies in its prompt.
            return replace(rest, sampling=replace(rest.sampling, max_tokens=1))
        if self._parser.scanner.in_reasoning and self._resumptions > PLAIN_RESUMPTIONS:
            return self._to_the_end_of_reasoning(rest)
        return rest

    def _to_the_end_of_reasoning(self, rest: Generation) -> Generation:
        codec = self._codec
        exits = codec.style.format.sections["reasoning"].exits
        markers = tuple(marker for marker, place in exits.items() if place != "draft")
        # vLLM leaves special tokens out of the text in which it looks for strings.
        special = set(codec.tokenizer.control_ids.values())
        ids = special.intersection(token for marker in markers for token in codec.encode(marker))
        stop_ids = sorted(ids.union(rest.stop_ids))
        return replace(rest, sampling=replace(rest.sampling, stop=markers), stop_ids=stop_ids)
