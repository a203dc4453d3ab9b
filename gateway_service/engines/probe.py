"""Whether a worker has the gateway's tokenizer."""

from collections.abc import Sequence

import msgspec
from msgspec import Struct

from gateway_service.engines.failures import Unfit
from gateway_service.engines.link import Link
from gateway_service.engines.profile import ask


class TokenizerProbe(Struct, frozen=True):
    """A text, and its ids by the gateway's tokenizer with no special tokens added."""

    text: str
    ids: Sequence[int]


class _Tokens(Struct):
    tokens: list[int]


async def compare_tokenizers(link: Link, probe: TokenizerProbe) -> None:
    body = msgspec.json.encode({"prompt": probe.text, "add_special_tokens": False})
    theirs = await ask(link, "/tokenize", _Tokens, body)
    if theirs and theirs.tokens != list(probe.ids):
        raise Unfit("has another tokenizer than the gateway. Give --model the model that the engine runs")
