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
        self.notes: list[str] = []
        self.new_bytes = 0

    def one(self, raw: Raw, convert: Callable[[Raw, str, "Reader"], T], path: str) -> T:
        """`convert(raw, path, self)`, which must be a plain function whose result nobody changes."""
        key = (convert, xxh3_128_digest(raw))
        return self._recall(key) if key in self._seen else self._learn(key, raw, convert, path)

    def each(self, raws: Sequence[Raw], convert: Callable[[Raw, str, "Reader"], T], path: str) -> list[T]:
        values = []
        for index, raw in enumerate(raws):
            key = (convert, xxh3_128_digest(raw))
            known = key in self._seen
            values.append(self._recall(key) if known else self._learn(key, raw, convert, f"{path}[{index}]"))
        return values

    def joined(self, parts: Sequence[P], join: Callable[[Sequence[P]], T]) -> T:
        """`join(parts)`, for parts that this reader gave out."""
        key = (join, *map(id, parts))
        if key not in self._seen:
            # Holding on to the parts keeps their ids from being used again.
            self._seen[key] = (join(parts), tuple(parts))
            self.new_bytes += _ENTRY_BYTES * len(parts)
        value: T = self._seen[key][0]
        return value

    def note(self, change: str) -> None:
        """Record a way in which the model's view differs from what the agent sent."""
        self.notes.append(change)

    def changes(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.notes))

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

    def _learn(self, key: object, raw: Raw, convert: Callable[[Raw, str, "Reader"], T], path: str) -> T:
        first_note = len(self.notes)
        value = convert(raw, path, self)
        self._seen[key] = (value, tuple(dict.fromkeys(self.notes[first_note:])))
        self.new_bytes += len(raw) + _ENTRY_BYTES
        return value

    def _recall(self, key: object) -> Any:
        value, notes = self._seen[key]
        self.notes += notes
        return value
