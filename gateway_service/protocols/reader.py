"""Decoding for one session's requests, which never decodes a message twice."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from secrets import token_hex
from typing import Any, TypeVar

from msgspec import Raw
from xxhash import xxh3_128_digest

from gateway_service.core.checkpoints import checkpoint
from gateway_service.core.images import ImageFile, may_hold_images
from gateway_service.core.notes import Note
from gateway_service.core.pixels import ImageLimits, image_refusal
from gateway_service.errors import ContextOverflow, InvalidRequest
from gateway_service.protocols.repeats import Place, Repeat, Scan

T = TypeVar("T")
P = TypeVar("P")

_ENTRY_BYTES = 256
_HUGE_BYTES = 8 * 2**20
_USUAL_BYTES_A_TOKEN, _MOST_BYTES_A_TOKEN = 4, 16


class Reader:
    """`seen` belongs to the session, and outlives the request."""

    def __init__(
        self,
        seen: dict[Any, Any],
        *,
        replace_images: bool,
        image_limits: ImageLimits | None = None,
        prompt_limit: int = 2**31,
        url_params: Mapping[str, str] | None = None,
        turn_id_tag: str = "",
    ) -> None:
        """Without `image_limits`, the model takes no images. `url_params` are of the path and the query."""
        self.image_limits = image_limits
        self.images: list[ImageFile] = []
        self._turn_id_tag = turn_id_tag
        self.url_params = url_params or {}
        self._seen = seen
        self.replace_images, self._prompt_limit = replace_images, prompt_limit
        self._notes: list[Note] = []
        self._scan = Scan()
        self._repeat_key: object = None
        self.new_bytes = 0

    def read(self, body: bytes, decode: Callable[[bytes, "Reader"], T]) -> T:
        """`decode(body, self)`, with the messages that repeat the last request's cut out first."""
        self._repeat_key = (Repeat, decode)
        scan = Scan(body, self._seen.get(self._repeat_key))
        if scan.skipped:
            # A fault is looked for again in the whole body, where its place has the right name.
            with suppress(InvalidRequest):
                return self._read_anew(scan, decode)
        return self._read_anew(Scan(body), decode)

    def _read_anew(self, scan: Scan, decode: Callable[[bytes, "Reader"], T]) -> T:
        """An earlier reading may have failed, or been interrupted."""
        self._scan, self._notes, self.images = scan, [], []
        return decode(scan.rest, self)

    def one(self, raw: Raw, convert: Callable[[Raw, str, "Reader"], T], path: str, index: int = -1) -> T:
        """`convert(raw, path, self)`, which must be a plain function whose result nobody changes."""
        key = (convert, xxh3_128_digest(raw))
        if (known := self._seen.get(key)) is None:
            known = self._seen[key] = self._convert(raw, convert, _located(path, index))
        elif known[1] or known[2]:
            self._notes += known[1]
            self.attach([place.file_in(raw, _located(path, index)) for place in known[2]])
        value: T = known[0]
        return value

    def _convert(
        self, raw: Raw, convert: Callable[[Raw, str, "Reader"], T], path: str
    ) -> tuple[T, tuple[Note, ...], tuple[Place, ...]]:
        checkpoint()
        self._refuse_huge(len(raw))
        first_note, first_image = len(self._notes), len(self.images)
        converted = convert(raw, path, self)
        places = tuple(Place.of(file, raw, path) for file in self.images[first_image:])
        self.new_bytes += len(raw) + _ENTRY_BYTES + sum(_ENTRY_BYTES - place.size for place in places)
        return converted, self._notes_since(first_note), places

    def attach(self, files: Sequence[ImageFile]) -> None:
        self.images += files
        if self.image_limits and len(self.images) > (limit := self.image_limits.count):
            problem = f"is past the limit of {limit} images in a request (--max-images)"
            raise image_refusal(self.images[limit].path, problem)

    def each(self, raws: Sequence[Raw], convert: Callable[[Raw, str, "Reader"], T], path: str) -> list[T]:
        """For a request's one list of messages."""
        first_note, first_image = len(self._notes), len(self.images)
        items, notes = self._scan.cut_before(raws)
        if not raws:
            return []
        self._notes += notes
        self.attach(self._scan.skipped_images())
        items += [self.one(raw, convert, path, index) for index, raw in enumerate(raws[:-1], len(items))]
        if repeat := self._scan.repeat(raws, items, self._notes_since(first_note), self.images[first_image:]):
            self._seen[self._repeat_key] = repeat
        return [*items, self.one(raws[-1], convert, path, len(items))]

    def _refuse_huge(self, size: int) -> None:
        """Decoding one such text would hold up every other request, only to find that it cannot fit."""
        if size <= max(_HUGE_BYTES, _MOST_BYTES_A_TOKEN * self._prompt_limit) or self.replace_images:
            return
        if not (self.image_limits and may_hold_images(self._scan.rest)):
            raise ContextOverflow(size // _USUAL_BYTES_A_TOKEN, self._prompt_limit)

    def joined(self, parts: Sequence[P], join: Callable[[Sequence[P]], T]) -> T:
        """`join(parts)`, once, for parts that this reader gave out."""
        key = (join, *map(id, parts))
        if (known := self._seen.get(key)) is None:
            # Holding on to the parts keeps their ids from being used again.
            known = self._seen[key] = (join(parts), tuple(parts))
            self.new_bytes += _ENTRY_BYTES * len(parts)
        value: T = known[0]
        return value

    def turn_id(self, prefix: str) -> str:
        return f"{prefix}{self._turn_id_tag}{token_hex(8)}"

    def note(self, change: Note) -> None:
        """Record a way in which the model's view differs from what the agent sent."""
        self._notes.append(change)

    def changes(self) -> tuple[Note, ...]:
        return self._notes_since(0)

    def _notes_since(self, start: int) -> tuple[Note, ...]:
        return tuple(dict.fromkeys(self._notes[start:]))


def _located(path: str, index: int) -> str:
    return path if index < 0 else f"{path}[{index}]"
