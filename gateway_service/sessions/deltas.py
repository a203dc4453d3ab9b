"""A sequence as stretches of an earlier one, with what is new between them. It takes linear time."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

S = TypeVar("S", str, bytes, memoryview, tuple[Any, ...])

BLOCK_BYTES = 64
# Having no factor in common with a block, it meets one within any shared stretch of 512 bytes.
STRIDE = 7


class Copy(NamedTuple):
    after: int
    """How many new items lie between the last copy and this one."""
    start: int
    end: int


class Delta(NamedTuple):
    copies: list[Copy]
    new: bytes

    @classmethod
    def of(cls, source: bytes, target: bytes) -> "Delta":
        copies = find_copies(source, target, BLOCK_BYTES)
        return cls(copies, b"".join(uncopied(target, copies)))

    def pieces(self, source: Sequence[memoryview]) -> list[memoryview]:
        """The target, as views of the source's pieces and of the new bytes."""
        starts = [0, *accumulate(map(len, source))]
        pieces = []
        for new, copied in parts(memoryview(self.new), self.copies):
            pieces.append(new)
            for index in range(bisect_right(starts, copied.start) - 1, bisect_right(starts, copied.stop - 1)):
                piece, offset = source[index], starts[index]
                is_whole = copied.start <= offset and starts[index + 1] <= copied.stop
                pieces.append(
                    piece if is_whole else piece[max(0, copied.start - offset) : copied.stop - offset]
                )
        return list(filter(None, pieces))


def find_copies(source: S, target: S, block: int) -> list[Copy]:
    """A stretch is found by any `block` items in it that lie at a multiple of `block` in the source."""
    places = {source[at : at + block]: at for at in reversed(range(0, len(source) - block + 1, block))}
    copies: list[Copy] = []
    done = at = 0
    while at + block <= len(target):
        if (start := places.get(target[at : at + block])) is None:
            at += 1 if block == 1 or at < done + block else STRIDE
            continue
        while at > done and start and source[start - 1] == target[at - 1]:
            at, start = at - 1, start - 1
        if at < done:
            at, start = done, start + done - at
        length = shared_length(source, start, target, at)
        if length < block:
            continue
        copies.append(Copy(at - done, start, start + length))
        done = at + length
        # Where a text repeats itself, only a block with the item that differs tells the right place.
        at = max(0, done - block + 1)
    return copies


def uncopied(target: S, copies: Sequence[Copy]) -> Iterator[S]:
    done = 0
    for after, start, end in copies:
        yield target[done : done + after]
        done += after + end - start
    yield target[done:]


def parts(new: S, copies: Sequence[Copy]) -> Iterator[tuple[S, slice]]:
    """The target, in order: some new items, and then a stretch of the source. Either may be empty."""
    done = 0
    for after, start, end in copies:
        yield new[done : done + after], slice(start, end)
        done += after
    yield new[done:], slice(0, 0)


def shared_length(source: S, start: int, target: S, at: int) -> int:
    """By whole slices, which are compared far faster than their items one by one."""
    most = min(len(source) - start, len(target) - at)
    length, step = 0, 1
    while step and length < most:
        end = min(most, length + step)
        if source[start + length : start + end] == target[at + length : at + end]:
            length, step = end, step * 2
        else:
            most, step = end - 1, (end - length) // 2
    return length
