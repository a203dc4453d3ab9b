"""Decoding for one session's requests, which never decodes a message twice."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from msgspec import Raw
from xxhash import xxh3_128_digest

from gateway_service.core.notes import Note
from gateway_service.errors import ContextOverflow, InvalidRequest
from gateway_service.protocols.parameters import MAX_MESSAGES
from gateway_service.protocols.repeats import Repeat, digest_up_to, offset_in

T = TypeVar("T")
P = TypeVar("P")

_ENTRY_BYTES = 256
_LEAST_REPEAT_BYTES = 32_000
_HUGE_BYTES = 8 * 2**20
_USUAL_BYTES_A_TOKEN, _MOST_BYTES_A_TOKEN = 4, 16


class Reader:
    """`seen` belongs to the session, and outlives the request."""

    def __init__(
        self,
        seen: dict[Any, Any],
        *,
        replace_images: bool,
        prompt_limit: int = 2**31,
        path_params: Mapping[str, str] | None = None,
    ) -> None:
        self.path_params = path_params or {}
        self._seen = seen
        self.replace_images, self._prompt_limit = replace_images, prompt_limit
        self._notes: list[Note] = []
        self._body = self._scanned = b""
        self._key: object = None
        self._skipped: Repeat | None = None
        self.new_bytes = 0

    def read(self, body: bytes, decode: Callable[[bytes, "Reader"], T]) -> T:
        """`decode(body, self)`, with the messages that repeat the last request's cut out first."""
        self._body, self._key = body, (Repeat, decode)
        repeat: Repeat | None = self._seen.get(self._key)
        if repeat and repeat.is_in(body):
            self._skipped, self._scanned = repeat, repeat.cut_from(body)
            # A fault is looked for again in the whole body, where its place has the right name.
            with suppress(InvalidRequest):
                return decode(self._scanned, self)
            self._notes.clear()
        self._skipped, self._scanned = None, body
        return decode(body, self)

    def one(self, raw: Raw, convert: Callable[[Raw, str, "Reader"], T], path: str, index: int = -1) -> T:
        """`convert(raw, path, self)`, which must be a plain function whose result nobody changes."""
        key = (convert, xxh3_128_digest(raw))
        if (known := self._seen.get(key)) is None:
            self._refuse_huge(len(raw))
            first_note = len(self._notes)
            converted = convert(raw, path if index < 0 else f"{path}[{index}]", self)
            known = self._seen[key] = (converted, tuple(dict.fromkeys(self._notes[first_note:])))
            self.new_bytes += len(raw) + _ENTRY_BYTES
        elif known[1]:
            self._notes += known[1]
        value: T = known[0]
        return value

    def each(self, raws: Sequence[Raw], convert: Callable[[Raw, str, "Reader"], T], path: str) -> list[T]:
        """For a request's one list of messages."""
        if not raws:
            return self._after_skipped(None, 0)
        start = offset_in(self._scanned, raws[0]) if len(self._body) >= _LEAST_REPEAT_BYTES else None
        first_note = len(self._notes)
        items = self._after_skipped(start, len(raws))
        items += [self.one(raw, convert, path, index) for index, raw in enumerate(raws[:-1], len(items))]
        if start is not None and (last := offset_in(self._scanned, raws[-1])) is not None:
            end = last + len(self._body) - len(self._scanned)
            notes = tuple(dict.fromkeys(self._notes[first_note:]))
            self._seen[self._key] = Repeat(start, end, digest_up_to(self._body, end), items, notes)
        return [*items, self.one(raws[-1], convert, path, len(items))]

    def _refuse_huge(self, size: int) -> None:
        """Decoding one such text would hold up every other request, only to find that it cannot fit."""
        if size > max(_HUGE_BYTES, _MOST_BYTES_A_TOKEN * self._prompt_limit) and not self.replace_images:
            raise ContextOverflow(size // _USUAL_BYTES_A_TOKEN, self._prompt_limit)

    def _after_skipped(self, start: int | None, count: int) -> list[Any]:
        """The items that were cut out before the `count` that begin at `start`."""
        if (skipped := self._skipped) is None:
            return []
        if start != skipped.start or len(skipped.items) + count > MAX_MESSAGES:
            raise InvalidRequest("The messages do not go on from the last request's.")
        self._notes += skipped.notes
        return skipped.items.copy()

    def joined(self, parts: Sequence[P], join: Callable[[Sequence[P]], T]) -> T:
        """`join(parts)`, once, for parts that this reader gave out."""
        key = (join, *map(id, parts))
        if (known := self._seen.get(key)) is None:
            # Holding on to the parts keeps their ids from being used again.
            known = self._seen[key] = (join(parts), tuple(parts))
            self.new_bytes += _ENTRY_BYTES * len(parts)
        value: T = known[0]
        return value

    def note(self, change: Note) -> None:
        """Record a way in which the model's view differs from what the agent sent."""
        self._notes.append(change)

    def changes(self) -> tuple[Note, ...]:
        return tuple(dict.fromkeys(self._notes))
