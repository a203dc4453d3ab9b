"""What engines and agents write down, apart from the gateway."""

import time
from functools import reduce
from zlib import crc32

import msgspec
from msgspec import Struct


class Step(Struct, omit_defaults=True):
    """A line of an engine's journal."""

    request: int
    time: float
    event: str
    """`began`, `sampled`, and at the end `stop`, `abort`, `nan`, `hung_up` or `killed`."""
    prefix: int = 0
    ids: list[int] = []
    logprobs: list[float] = []
    version: str = ""
    question: str = ""
    """With `began`: the one that the request is to answer."""
    replica: str = ""
    """With `began`: the address that the request came from."""


class Receipt(Struct):
    """A whole reply, as its agent got it."""

    session_id: str
    question: str
    id: str
    text: str
    retries: int
    """Those of the `openai` client."""
    cut_streams: int
    began: float
    ended: float
    is_last: bool


def finished_sessions(receipts):
    """Only an outage makes an agent stop early."""
    return {receipt.session_id for receipt in receipts if receipt.is_last}


def earned_by(text):
    """The reward for a reply. Replies are random, so each has its own, and sums of them are exact."""
    return crc32(text.encode()) / 2**32


def extended(prefix, token):
    return hash((prefix, token))


def prefix_of(ids):
    """A hash of all the ids, the same in every process."""
    return reduce(extended, ids, 0)


def journal_of(engine):
    return engine.log.with_suffix(".jsonl")


def close_journal(path):
    """Ends the requests of an engine that has been killed."""
    steps = read_journal(path)
    last = {step.request: step.event for step in steps}
    cut = [request for request, event in last.items() if event in ("began", "sampled")]
    steps += [Step(request, time.time(), "killed") for request in cut]
    path.write_bytes(msgspec.json.Encoder().encode_lines(steps))


def read_journal(path):
    # The last line can be in the middle of being written.
    return msgspec.json.Decoder(Step).decode_lines(path.read_bytes().rpartition(b"\n")[0])
