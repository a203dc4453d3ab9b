"""An agent's request starts with the bytes of its last one. Those need not even be scanned again."""

from typing import Any

import numpy as np
from msgspec import Raw, Struct
from xxhash import xxh3_128_digest

from gateway_service.core.notes import Note


class Repeat(Struct, frozen=True):
    """A stretch of a body's list of messages, from its first item up to the start of its last."""

    start: int
    end: int
    digest: bytes
    """Of the whole body up to `end`."""
    items: list[Any]
    notes: tuple[Note, ...]

    def is_in(self, body: bytes) -> bool:
        return digest_up_to(body, self.end) == self.digest

    def cut_from(self, body: bytes) -> bytes:
        return body[: self.start] + body[self.end :]


def digest_up_to(body: bytes, end: int) -> bytes:
    return xxh3_128_digest(memoryview(body)[:end])


def offset_in(body: bytes, raw: Raw) -> int | None:
    """A decoded `Raw` is a view into its document. None if that document is not `body`."""
    offset = _address(raw) - _address(body)
    return offset if 0 <= offset < len(body) else None


def _address(data: bytes | Raw) -> int:
    address: int = np.frombuffer(data, np.uint8).__array_interface__["data"][0]
    return address
