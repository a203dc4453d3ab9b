"""An agent's request starts with the bytes of its last one. Those need not even be scanned again."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec import Raw, Struct
from xxhash import xxh3_128_digest

from gateway_service.core.conversation import Image
from gateway_service.core.images import ImageFile
from gateway_service.core.notes import Note
from gateway_service.errors import InvalidRequest
from gateway_service.protocols.parameters import MAX_MESSAGES

_LEAST_REPEAT_BYTES = 32_000


class Place(Struct, frozen=True):
    """Where an image lay in some bytes, so that it is found again without a look at them."""

    image: Image
    path: str
    start: int
    size: int
    needs_respelling: bool

    @classmethod
    def of(cls, file: ImageFile, raw: Raw, path: str) -> "Place":
        """Within `raw`, which stands at `path`."""
        start = _address(file.base64) - _address(raw)
        return cls(file.image, file.path.removeprefix(path), start, len(file.base64), file.needs_respelling)

    def file_in(self, data: bytes | Raw, path: str = "") -> ImageFile:
        base64 = memoryview(data)[self.start : self.start + self.size]
        return ImageFile(self.image, path + self.path, base64, self.needs_respelling)


class Repeat(Struct, frozen=True):
    """A stretch of a body's list of messages, from its first item up to the start of its last."""

    start: int
    end: int
    digest: bytes
    """Of the whole body up to `end`."""
    items: list[Any]
    notes: tuple[Note, ...]
    images: Sequence[Place]


class Scan:
    """One request's body, less the stretch that it shares with the last request's."""

    def __init__(self, body: bytes = b"", last: Repeat | None = None) -> None:
        self._body = self.rest = body
        self.skipped: Repeat | None = None
        if last and _digest_up_to(body, last.end) == last.digest:
            self.skipped = last
            self.rest = body[: last.start] + body[last.end :]

    def cut_before(self, raws: Sequence[Raw]) -> tuple[list[Any], tuple[Note, ...]]:
        """The items that were cut out before `raws`, the list of messages in `rest`, and their notes."""
        if (skipped := self.skipped) is None:
            return [], ()
        goes_on = raws and self._offset(raws[0]) == skipped.start
        if not goes_on or len(skipped.items) + len(raws) > MAX_MESSAGES:
            raise InvalidRequest("The messages do not go on from the last request's.")
        return skipped.items.copy(), skipped.notes

    def skipped_images(self) -> list[ImageFile]:
        return [place.file_in(self._body) for place in self.skipped.images] if self.skipped else []

    def repeat(
        self, raws: Sequence[Raw], items: list[Any], notes: tuple[Note, ...], images: Sequence[ImageFile]
    ) -> Repeat | None:
        """What the next request may skip: `items`, which are all but the last of the messages."""
        if len(self._body) < _LEAST_REPEAT_BYTES:
            return None
        start, last = self._offset(raws[0]), self._offset(raws[-1])
        if start is None or last is None:
            return None
        cut = len(self._body) - len(self.rest)
        places = list(self.skipped.images) if self.skipped else []
        for file in images[len(places) :]:
            offset = _address(file.base64) - _address(self.rest)
            places.append(Place(file.image, file.path, offset + cut, len(file.base64), file.needs_respelling))
        return Repeat(start, last + cut, _digest_up_to(self._body, last + cut), items, notes, places)

    def _offset(self, raw: Raw) -> int | None:
        """A decoded `Raw` is a view into its document. None if that document is not `rest`."""
        offset = _address(raw) - _address(self.rest)
        return offset if 0 <= offset < len(self.rest) else None


def _digest_up_to(body: bytes, end: int) -> bytes:
    return xxh3_128_digest(memoryview(body)[:end])


def _address(data: bytes | Raw | memoryview) -> int:
    address: int = np.frombuffer(data, np.uint8).__array_interface__["data"][0]
    return address
