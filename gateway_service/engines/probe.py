"""Whether a worker has the gateway's tokenizer."""

from collections.abc import Sequence

import msgspec
from msgspec import Struct

from gateway_service.engines.failures import Unfit
from gateway_service.engines.link import Link
from gateway_service.engines.profile import ask

ANOTHER = "has another tokenizer than the gateway. Give --model the model that the engine runs"


class TokenizerProbe(Struct, frozen=True):
    """A plain text, and its ids by the gateway's tokenizer with no special tokens added."""

    text: str
    ids: Sequence[int]
    special: Sequence["TokenizerProbe"] = ()
    """The same for special tokens, each by itself."""


class _Tokens(Struct):
    tokens: list[int]


class _Text(Struct):
    prompt: str = ""
    """vLLM's name for it."""
    text: str = ""


async def compare_tokenizers(link: Link, probe: TokenizerProbe) -> None:
    if await _encode(link, probe.text) not in (None, list(probe.ids)):
        raise Unfit(ANOTHER)
    for token in probe.special:
        if not await _has_special(link, token):
            raise Unfit(ANOTHER)


async def _has_special(link: Link, token: TokenizerProbe) -> bool:
    ids = await _encode(link, token.text)
    if ids is None or ids == list(token.ids):
        return True
    if len(ids) == 1:
        return False
    # Mistral's own tokenizer takes any spelling for plain text, so only the way back can tell.
    body = msgspec.json.encode({"tokens": token.ids, "skip_special_tokens": False})
    spelled = await ask(link, "/detokenize", _Text, body)
    return spelled is None or (spelled.prompt or spelled.text).strip() == token.text.strip()


async def _encode(link: Link, text: str) -> list[int] | None:
    body = msgspec.json.encode({"prompt": text, "add_special_tokens": False})
    answer = await ask(link, "/tokenize", _Tokens, body)
    return answer.tokens if answer else None
