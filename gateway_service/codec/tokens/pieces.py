"""The bytes of each token."""

import re
from collections.abc import Iterable

from gateway_service.codec.tokens.encoders import Reference
from gateway_service.errors import StartupError

# Byte-level vocabularies write a printable byte as itself, and the others in order from U+0100.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {256 + index: byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}
_RAW_BYTE = re.compile(r"<0x([0-9A-F]{2})>")


class Pieces(dict[int, bytes]):
    """Filled as ids are met. An id beyond the vocabulary has no bytes."""

    def __init__(self, tokenizer: Reference) -> None:
        added = tokenizer.added_tokens()
        self._tokenizer = tokenizer
        self._byte_level = tokenizer.is_byte_level
        self.size = max(tokenizer.vocab_size(), max(added, default=0) + 1)
        super().__init__({token_id: self._with_spaces(token.content) for token_id, token in added.items()})
        sample = "Two words,\n  café 世界"
        ids = tokenizer.encode(sample)
        if self.join(ids).decode(errors="replace").strip() != tokenizer.decode(ids).strip():
            raise StartupError(
                "The tokenizer is neither byte-level nor SentencePiece, so it cannot be decoded."
            )

    def __missing__(self, token_id: int) -> bytes:
        token = self._tokenizer.id_to_token(token_id) if 0 <= token_id < self.size else None
        if token is None:
            return b""
        if self._byte_level:
            self[token_id] = token.translate(_BYTES).encode("latin-1", errors="replace")
        elif raw := _RAW_BYTE.fullmatch(token):
            self[token_id] = bytes.fromhex(raw[1])
        else:
            self[token_id] = self._with_spaces(token)
        return self[token_id]

    def join(self, ids: Iterable[int]) -> bytes:
        return b"".join(map(self.__getitem__, ids))

    def _with_spaces(self, token: str) -> bytes:
        return (token if self._byte_level else token.replace("\u2581", " ")).encode()
