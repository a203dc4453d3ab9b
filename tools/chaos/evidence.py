"""What engines and agents write down, apart from the gateway."""

from functools import reduce
from zlib import crc32

import msgspec
from msgspec import Struct

TURNS = 10


class Step(Struct, omit_defaults=True):
    """A line of an engine's journal."""

    request: int
    time: float
    event: str
    """`began`, `sampled`, and at the end `stop`, `abort`, `nan` or `hung_up`."""
    prefix: int = 0
    ids: list[int] = []
    logprobs: list[float] = []
    version: str = ""


class Receipt(Struct):
    """A whole reply, as its agent got it."""

    session_id: str
    question: str
    id: str
    text: str
    retries: int
    """Those of the `openai` client."""
    cut_streams: int


def earned_by(text):
    """The reward for a reply. Replies are random, so each has its own, and sums of them are exact."""
    return crc32(text.encode()) / 2**32


def extended(prefix, token):
    return hash((prefix, token))


def prefix_of(ids):
    """A hash of all the ids, the same in every process."""
    return reduce(extended, ids, 0)


def read_journal(path):
    # The last line can be in the middle of being written.
    return msgspec.json.Decoder(Step).decode_lines(path.read_bytes().rpartition(b"\n")[0])
