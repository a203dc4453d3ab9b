"""Decoding for one session's requests, which never decodes a message twice."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from msgspec import Raw
from xxhash import xxh3_128_digest

from gateway_service.errors import InvalidRequest

T = TypeVar("T")
P = TypeVar("P")

IMAGE_NOTE = "[An image was left out: this model reads text only.]"
_ENTRY_BYTES = 256


class Reader:
    """`seen` belongs to the session, and outlives the request."""

    def __init__(self, seen: dict[Any, Any], *, replace_images: bool) -> None:
        self._seen = seen
        self._replace_images = replace_images
        self._notes: list[str] = []
        self.new_bytes = 0

    def one(self, raw: Raw, convert: Callable[[Raw, str, "Reader"], T], path: str, index: int = -1) -> T:
        """`convert(raw, path, self)`, which must be a plain function whose result nobody changes."""
        key = (convert, xxh3_128_digest(raw))
        if (known := self._seen.get(key)) is None:
            first_note = len(self._notes)
            converted = convert(raw, path if index < 0 else f"{path}[{index}]", self)
            known = self._seen[key] = (converted, tuple(dict.fromkeys(self._notes[first_note:])))
            self.new_bytes += len(raw) + _ENTRY_BYTES
        elif known[1]:
            self._notes += known[1]
        value: T = known[0]
        return value

    def each(self, raws: Sequence[Raw], convert: Callable[[Raw, str, "Reader"], T], path: str) -> list[T]:
        return [self.one(raw, convert, path, index) for index, raw in enumerate(raws)]

    def joined(self, parts: Sequence[P], join: Callable[[Sequence[P]], T]) -> T:
        """`join(parts)`, once, for parts that this reader gave out."""
        key = (join, *map(id, parts))
        if (known := self._seen.get(key)) is None:
            # Holding on to the parts keeps their ids from being used again.
            known = self._seen[key] = (join(parts), tuple(parts))
            self.new_bytes += _ENTRY_BYTES * len(parts)
        value: T = known[0]
        return value

    def note(self, change: str) -> None:
        """Record a way in which the model's view differs from what the agent sent."""
        self._notes.append(change)

    def changes(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self._notes))

    def image(self, path: str) -> str:
        """The text that stands for the image at `path`."""
        if not self._replace_images:
            raise InvalidRequest(
                f"`{path}` is an image, and this gateway takes text only. "
                "Start it with --replace-images to swap each image for a short note.",
                path,
            )
        self.note("image_replaced")
        return IMAGE_NOTE
