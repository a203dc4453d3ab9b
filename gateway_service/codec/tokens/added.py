"""Added tokens that only `tokenizer_config.json` lists. `transformers` has them, so the engine does."""

from collections.abc import Collection
from itertools import count

import msgspec
from msgspec import UNSET, Raw, Struct, UnsetType
from msgspec.structs import replace

from gateway_service.codec.tokens.encoders import Reference
from gateway_service.codec.tokens.pieces import Pieces
from gateway_service.errors import StartupError


class _Token(Struct, kw_only=True):
    id: int = 0
    content: str
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool | None = None
    special: bool = False
    control: bool | UnsetType = UNSET
    """Only in format 2.0."""

    @property
    def matching(self) -> tuple[str, bool, bool, bool]:
        return self.content, self.single_word, self.lstrip, self.rstrip


class _Definition(Struct):
    added_tokens: list[_Token] = []


def with_added_tokens(definition: str, listed: object, named: Collection[str]) -> str:
    """The very same text where nothing is lacking, since sessions are bound to its fingerprint."""
    try:
        wanted = msgspec.convert(listed, dict[int, _Token], str_keys=True)
    except msgspec.ValidationError as error:
        raise StartupError(
            f"`added_tokens_decoder` in tokenizer_config.json is malformed: {error}."
        ) from None
    try:
        tokens = {one.content: one for one in msgspec.json.decode(definition, type=_Definition).added_tokens}
    except msgspec.DecodeError as error:
        raise StartupError(f"The model's tokenizer.json cannot be read: {error}.") from None
    present = {token.matching for token in tokens.values()}
    lacking = [one for _, one in sorted(wanted.items()) if one.content and one.matching not in present]
    if not lacking:
        return definition

    reference = Reference(definition)
    # `transformers` takes only the order from the listed ids, and leaves no gaps.
    free_ids = count(Pieces(reference).size)
    for token in lacking:
        known = tokens[token.content].id if token.content in tokens else reference.token_to_id(token.content)
        tokens[token.content] = replace(
            token,
            id=next(free_ids) if known is None else known,
            normalized=not token.special if token.normalized is None else token.normalized,
            special=token.special or token.content in named,
        )
    sections = msgspec.json.decode(definition, type=dict[str, Raw])
    in_order = sorted(tokens.values(), key=lambda token: token.id)
    return msgspec.json.encode({**sections, "added_tokens": in_order}).decode()
