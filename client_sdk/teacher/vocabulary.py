"""Whether the teacher reads a batch's ids as the student's tokenizer does."""

import re
from bisect import bisect_left
from collections.abc import Iterable

from msgspec import Struct

from client_sdk.errors import RolloutError
from client_sdk.records import Trajectory, Vocabulary
from client_sdk.teacher.link import Link

OPT_OUT = "If you know that the vocabularies agree, pass check_vocabulary=False."
_PART_OF_A_CHARACTER = re.compile(r"\\x[89a-f][0-9a-f]")
# Tokenizers may drop these as they decode: at the start, and by `clean_up_tokenization_spaces`.
_OPTIONAL_SPACES = re.compile(r"^ +| +(?=[.,?!']|n't)|(?<=') +")


class _Spelling(Struct):
    text: str = ""
    prompt: str = ""
    """vLLM's name for it."""


async def require_same_vocabulary(link: Link, vocabulary: Vocabulary, rows: Iterable[Trajectory]) -> None:
    """The teacher spells every id of the rows that stands for whole characters."""
    used: set[int] = set()
    for row in rows:
        used.update(row.prompt_ids, row.response_ids)
    known = sorted(used & vocabulary.pieces.keys())
    ids = [token for token in known if not _PART_OF_A_CHARACTER.search(vocabulary.pieces[token])]
    if not ids:
        raise RolloutError(
            "The batch has no vocabulary to compare with the teacher's. "
            f"Make it with Batch.from_groups(groups, await gateway.vocabulary()). {OPT_OUT}"
        )
    # A model can sample an id that has no text. SGLang refuses one that it lacks here, and dies of it later.
    await _spell(link, [max(used)])
    pieces = [vocabulary.pieces[token] for token in ids]
    theirs = _comparable(await _spell(link, ids))
    if theirs == _comparable("".join(pieces)):
        return

    def differs_by(index: int) -> bool:
        return not theirs.startswith(_comparable("".join(pieces[: index + 1])).rstrip(" "))

    first = bisect_left(range(len(ids) - 1), True, key=differs_by)
    raise RolloutError(
        f"The teacher at {link.url} has another vocabulary than the batch: it reads the id {ids[first]} "
        f"as {await _spell(link, [ids[first]])!r:.80}, and the student as {pieces[first]!r:.80}."
    )


def _comparable(text: str) -> str:
    return _OPTIONAL_SPACES.sub("", text)


async def _spell(link: Link, ids: list[int]) -> str:
    try:
        answer = await link.ask("/detokenize", {"tokens": ids, "skip_special_tokens": False}, _Spelling)
    except RolloutError as error:
        raise type(error)(
            f"{error} It may have another vocabulary than the batch, or no tokenizer to ask, "
            f"as with a router or --skip-tokenizer-init. {OPT_OUT}"
        ) from None
    return answer.text or answer.prompt
