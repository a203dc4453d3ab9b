"""The two encoders of a `tokenizer.json`: `tokenizers`, in either of its lines, and `fastokens`."""

from typing import Any

import fastokens
import msgspec
import tokenizers
from msgspec import Raw
from tokenizers import AddedToken

from gateway_service.errors import StartupError

# From 1.0 on, a `Tokenizer` can only be edited, and what it compiles to does the work.
_COMPILES = hasattr(tokenizers.Tokenizer, "compile")

_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
_DIGITS_THEN_WORDS = [{"type": "Digits", "individual_digits": True}, _BYTE_LEVEL]
_BOTH_AT_ONCE = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+(?![^\s\p{N}])|\s+"


class Reference:
    """`tokenizers` 0.23 or 1. Both are needed, because `transformers` allows only the older."""

    _editable: Any
    _encoder: Any

    def __init__(self, definition: str) -> None:
        try:
            sections = _sections(definition)
            if not _COMPILES and sections.get("version") == Raw(b'"2.0"'):
                raise ValueError("it is in format 2.0, which needs tokenizers 1")
            self._editable = tokenizers.Tokenizer.from_str(_joined(sections))
            self._encoder = self._editable.compile() if _COMPILES else self._editable
        except Exception as error:  # 0.23 raises no narrower type.
            raise StartupError(
                f"The model's tokenizer.json cannot be read by tokenizers {tokenizers.__version__}: {error}."
            ) from None
        self._special_as_text = False
        self.is_byte_level = "ByteLevel" in repr(self._editable.decoder)

    def added_tokens(self) -> dict[int, AddedToken]:
        return dict(self._encoder.added_tokens if _COMPILES else self._encoder.get_added_tokens_decoder())

    def vocab_size(self) -> int:
        return int(self._encoder.get_vocab_size())

    def token_to_id(self, token: str) -> int | None:
        token_id: int | None = self._encoder.token_to_id(token)
        return token_id

    def id_to_token(self, token_id: int) -> str | None:
        token: str | None = self._encoder.id_to_token(token_id)
        return token

    def encode(self, text: str) -> list[int]:
        if _COMPILES:
            encoding = self._encoder.encode(
                text, add_special_tokens=False, encode_special_tokens=self._special_as_text
            )
        else:
            # Unlike `encode`, this lets other threads run.
            [encoding] = self._encoder.encode_batch_fast([text], add_special_tokens=False)
        ids: list[int] = encoding.ids
        return ids

    def decode(self, ids: list[int]) -> str:
        return str(self._encoder.decode(ids, skip_special_tokens=False))

    def replace_special_tokens(self, tokens: list[AddedToken]) -> None:
        """Adds `tokens`. From now on, the spelling of a special token is encoded as text."""
        self._editable.add_tokens(tokens)
        self._special_as_text = True
        if _COMPILES:
            self._encoder = self._editable.compile()
        else:
            self._encoder.encode_special_tokens = True


def load_fast(definition: str) -> fastokens.Tokenizer | None:
    try:
        return fastokens.Tokenizer.from_json_str(_joined(_in_one_pass(_sections(definition))))
    except (ValueError, msgspec.DecodeError):
        return None


def _sections(definition: str) -> dict[str, Raw]:
    """A file may ask for truncation and padding, which would corrupt a prompt."""
    sections = msgspec.json.decode(definition, type=dict[str, Raw])
    return sections | {"truncation": Raw(b"null"), "padding": Raw(b"null")}


def _joined(sections: dict[str, Raw]) -> str:
    return msgspec.json.encode(sections).decode()


def _in_one_pass(sections: dict[str, Raw]) -> dict[str, Raw]:
    """`fastokens` is several times quicker when digits and words are split by one pattern."""
    if msgspec.json.decode(sections.get("pre_tokenizer", b"null")) != _sequence(_DIGITS_THEN_WORDS):
        return sections
    split = {"type": "Split", "pattern": {"Regex": _BOTH_AT_ONCE}, "behavior": "Isolated", "invert": False}
    steps = _sequence([split, _BYTE_LEVEL | {"use_regex": False}])
    return sections | {"pre_tokenizer": Raw(msgspec.json.encode(steps))}


def _sequence(steps: object) -> dict[str, object]:
    return {"type": "Sequence", "pretokenizers": steps}
