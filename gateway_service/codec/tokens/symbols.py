"""A reply as text in which a control token differs from its spelling.

A model that copies `<|end|>` out of a file, letter by letter, has not ended anything. So each control token
becomes a symbol of two lone surrogates, which no decoded text can hold.
"""

import codecs
import re
from collections.abc import Collection, Iterable, Sequence
from functools import cache
from itertools import groupby

from gateway_service.codec.tokens.tokenizer import Tokenizer

SYMBOL = re.compile("[\ud800-\udbff][\udc00-\udfff]")


class Symbols:
    def __init__(self, tokenizer: Tokenizer, stop_ids: Collection[int]) -> None:
        self.pieces = tokenizer.pieces
        self._control = tokenizer.control
        self._by_token = {
            token: chr(0xD800 + index // 1024) + chr(0xDC00 + index % 1024)
            for index, token in enumerate(tokenizer.control_ids)
        }
        self._tokens = {symbol: token for token, symbol in self._by_token.items()}
        self.by_id = {tokenizer.control_ids[token]: symbol for token, symbol in self._by_token.items()}
        self.by_id |= dict.fromkeys(stop_ids, "")
        self.literal = cache(self.encode)
        """`encode`, for the fixed words of a format."""

    def encode(self, text: str) -> str:
        return self._control.sub(lambda token: self._by_token[token[0]], text)

    def spell(self, text: str) -> str:
        if text.isascii():
            return text
        return SYMBOL.sub(lambda symbol: self._tokens.get(symbol[0], symbol[0]), text)


class Decoder:
    """Gives whole characters only, however the ids are cut."""

    def __init__(self, symbols: Symbols) -> None:
        self._symbols = symbols.by_id
        self._pieces = symbols.pieces
        self._partial = b""

    @property
    def in_character(self) -> bool:
        return bool(self._partial)

    def feed(self, ids: Sequence[int]) -> str:
        if self._symbols.keys().isdisjoint(ids):
            return self._decode(ids)
        parts = []
        for is_symbol, run in groupby(ids, self._symbols.__contains__):
            if is_symbol:
                parts += [self.flush(), *map(self._symbols.__getitem__, run)]
            else:
                parts.append(self._decode(run))
        return "".join(parts)

    def flush(self) -> str:
        partial, self._partial = self._partial, b""
        return partial.decode(errors="replace")

    def _decode(self, ids: Iterable[int]) -> str:
        data = self._partial + self._pieces.join(ids)
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._partial = data[used:]
        return text
