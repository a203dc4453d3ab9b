"""Recently used values, up to a size in bytes."""

from collections import OrderedDict
from threading import Lock

ENTRY_OVERHEAD = 256


class Cache:
    def __init__(self, max_bytes: int) -> None:
        self.size = 0
        self._max_bytes = max_bytes
        self._entries: OrderedDict[bytes, bytes] = OrderedDict()
        self._lock = Lock()

    def get(self, key: bytes) -> bytes | None:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    def put(self, key: bytes, value: bytes) -> None:
        with self._lock:
            # One huge prompt must not push out all the others.
            if key in self._entries or _size(key, value) > self._max_bytes // 8:
                return
            self._entries[key] = value
            self.size += _size(key, value)
            while self.size > self._max_bytes:
                self.size -= _size(*self._entries.popitem(last=False))


def _size(key: bytes, value: bytes) -> int:
    return len(key) + len(value) + ENTRY_OVERHEAD
