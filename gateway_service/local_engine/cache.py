"""Keys and values: those of one sequence, and those kept for later requests with the same opening."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable
from itertools import compress, count
from operator import ne

import torch

SPARE_TOKENS = 64
KEPT_BYTES = 2**30
KEPT_SEQUENCES = 256


def shared_length(first: list[int], second: list[int]) -> int:
    return next(compress(count(), map(ne, first, second)), min(len(first), len(second)))


class Memory:
    """What each layer has computed for `ids`, shaped (key or value, 1, head, position, width)."""

    def __init__(self, scope: Hashable = None) -> None:
        self.scope = scope
        """Only requests of the same scope share what they have computed."""
        self.ids: list[int] = []
        self._layers: dict[int, torch.Tensor] = {}

    @property
    def size(self) -> int:
        return sum(layer.nbytes for layer in self._layers.values())

    def extend(self, layer: int, new: torch.Tensor) -> torch.Tensor:
        """Writes after `ids`, and gives the layer up to the end of what was written."""
        start, added = len(self.ids), new.shape[3]
        store = self._layers.get(layer)
        if store is None or store.shape[3] < start + added:
            room = start + added + max(SPARE_TOKENS, start // 4)
            grown = self._layers[layer] = new.new_empty((*new.shape[:3], room, new.shape[4]))
            if store is not None:
                grown.narrow(3, 0, start).copy_(store.narrow(3, 0, start))
            store = grown
        store.narrow(3, start, added).copy_(new)
        return store.narrow(3, 0, start + added)

    def fork(self, length: int) -> "Memory":
        """The fork's layers are views with no room, so its first write copies them."""
        fork = Memory(self.scope)
        fork.ids = self.ids[:length]
        fork._layers = {index: layer.narrow(3, 0, length) for index, layer in self._layers.items()}
        return fork


class PrefixCache:
    def __init__(self) -> None:
        self._kept: OrderedDict[Memory, int] = OrderedDict()

    def keep(self, memory: Memory) -> None:
        for old in list(self._kept):
            if old.scope == memory.scope and old.ids == memory.ids[: len(old.ids)]:
                del self._kept[old]
        self._kept[memory] = memory.size
        while len(self._kept) > KEPT_SEQUENCES or sum(self._kept.values()) > KEPT_BYTES:
            self._kept.popitem(last=False)

    def recall(self, ids: list[int], scope: Hashable, in_use: Iterable[Memory]) -> Memory:
        """A memory of the longest known opening of `ids`."""
        known = [memory for memory in (*self._kept, *in_use) if memory.scope == scope]
        best = max(known, key=lambda memory: shared_length(memory.ids, ids), default=Memory(scope))
        return best.fork(shared_length(best.ids, ids))

    def clear(self) -> None:
        self._kept.clear()
