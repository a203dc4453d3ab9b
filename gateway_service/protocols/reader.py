"""Decoding for one session's requests, which never decodes a message twice."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from msgspec import Raw
from xxhash import xxh3_128_digest

from gateway_service.errors import InvalidRequest

T = TypeVar("T")

IMAGE_NOTE = "[An image was left out: this model reads text only.]"


class Reader:
    """`seen` belongs to the session, and outlives the request."""

    def __init__(self, seen: dict[Any, Any], *, replace_images: bool) -> None:
        self._seen = seen
        self._replace_images = replace_images
        self.notes: list[str] = []
        self.new_bytes = 0

    def one(self, raw: Raw, convert: Callable[[Raw, str, "Reader"], T], path: str) -> T:
        """`convert(raw, path, self)`, which must be a plain function whose result nobody changes."""
        key = (convert, xxh3_128_digest(raw))
        if (known := self._seen.get(key)) is None:
            first_note = len(self.notes)
            known = self._seen[key] = (convert(raw, path, self), tuple(self.notes[first_note:]))
            self.new_bytes += len(raw)
        elif known[1]:
            self.notes += known[1]
        value: T = known[0]
        return value

    def each(self, raws: Sequence[Raw], convert: Callable[[Raw, str, "Reader"], T], path: str) -> list[T]:
        return [self.one(raw, convert, f"{path}[{index}]") for index, raw in enumerate(raws)]

    def image(self, path: str) -> str:
        """The text that stands for the image at `path`."""
        if not self._replace_images:
            raise InvalidRequest(
                f"`{path}` is an image, and this gateway takes text only. "
                "Start it with --replace-images to swap each image for a short note.",
                path,
            )
        self.notes.append("image_replaced")
        return IMAGE_NOTE
