"""Loads the two encoders from the text of a `tokenizer.json`."""

import fastokens
import msgspec
import tokenizers
from msgspec import Raw

from gateway_service.errors import StartupError

_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
_DIGITS_THEN_WORDS = [{"type": "Digits", "individual_digits": True}, _BYTE_LEVEL]
_BOTH_AT_ONCE = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+(?![^\s\p{N}])|\s+"


def load_reference(definition: str) -> tokenizers.Tokenizer:
    try:
        tokenizer = tokenizers.Tokenizer.from_str(definition)
    except Exception as error:  # The library raises no narrower type.
        raise StartupError(f"The model's tokenizer.json cannot be read: {error}.") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def load_fast(definition: str) -> fastokens.Tokenizer | None:
    try:
        tokenizer = fastokens.Tokenizer.from_json_str(_in_one_pass(definition))
    except (ValueError, msgspec.DecodeError):
        return None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _in_one_pass(definition: str) -> str:
    """`fastokens` is several times quicker when digits and words are split by one pattern."""
    parts = msgspec.json.decode(definition, type=dict[str, Raw])
    if msgspec.json.decode(parts.get("pre_tokenizer", b"null")) != _sequence(_DIGITS_THEN_WORDS):
        return definition
    split = {"type": "Split", "pattern": {"Regex": _BOTH_AT_ONCE}, "behavior": "Isolated", "invert": False}
    return msgspec.json.encode(
        parts | {"pre_tokenizer": _sequence([split, _BYTE_LEVEL | {"use_regex": False}])}
    ).decode()


def _sequence(steps: object) -> dict[str, object]:
    return {"type": "Sequence", "pretokenizers": steps}
