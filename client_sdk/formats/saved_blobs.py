"""Images and routed experts in a saved line: rows name them by digest, and `blobs` has their bytes."""

import os
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any, BinaryIO

import msgspec
import numpy as np
from msgspec import Raw, Struct, field, structs

from client_sdk.blobs import Blobs, ExpertsShape, ImageSpan, PackedExperts, StoredExperts, blob_digest
from client_sdk.records import Trajectory


class SavedRow(Trajectory, kw_only=True):
    images: list[ImageSpan] = field(default_factory=list)  # type: ignore[assignment]
    packed_experts: StoredExperts | None = field(default=None, name="routed_experts")  # type: ignore[assignment]

    def filled(self, blobs: Blobs) -> Trajectory:
        try:
            images = [image.filled(blobs) for image in self.images]
            experts = self.packed_experts and self.packed_experts.filled(blobs)
        except KeyError as error:
            raise ValueError(
                f"neither it nor a line before it has the blob {error.args[0]!r:.80}. An image is saved in "
                "the first line that uses it, so pick episodes with Batch.load and save, and not by lines"
            ) from None
        row = structs.replace(Trajectory(**structs.asdict(self)), images=images, packed_experts=experts)
        _check_images(row)
        if experts and len(experts.data) != _token_bytes(experts) * (_length(row) - 1):
            raise ValueError("a row's ids and its routed_experts differ in length")
        return row


class LineBlobs:
    """Gathers those of one line, each once."""

    def __init__(self) -> None:
        self.images: dict[str, bytes] = {}
        self.experts: dict[str, bytes] = {}

    def named(self, row: Trajectory) -> dict[str, Any]:
        """The row's fields that name blobs."""
        spans = [
            ImageSpan(_add(self.images, image.data), image.media_type, image.start, image.end)
            for image in row.images
        ]
        experts = row.packed_experts
        if experts is None:
            return {"images": spans}
        digests = tuple(_add(self.experts, part) for part in _by_turn(experts, row))
        stored = StoredExperts(experts.dtype, experts.layers, experts.per_token, digests)
        return {"images": spans, "packed_experts": stored}


class BlobsOnDisk(Mapping[str, bytes]):
    """Those of the lines that were added, read from `file` when they are asked for."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._places: dict[str, tuple[int, int]] = {}

    def add(self, line: bytes, offset: int) -> None:
        start = 0
        for digest, text in encoded_blobs(line).items():
            start = line.index(text, start)
            self._places[digest] = offset + start, len(text)

    def __getitem__(self, digest: str) -> bytes:
        offset, size = self._places[digest]
        return msgspec.json.decode(os.pread(self._file.fileno(), size, offset), type=bytes)

    def __contains__(self, digest: object) -> bool:
        return digest in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)


class _Encoded(Struct):
    blobs: dict[str, Raw] = {}


def encoded_blobs(line: bytes) -> dict[str, Raw]:
    return msgspec.json.decode(line[line.index(b"{") :], type=_Encoded).blobs


def check_digests(blobs: Blobs) -> None:
    for digest, data in blobs.items():
        if blob_digest(data) != digest:
            raise ValueError(f"the blob {digest!r:.80} is damaged: its bytes have another SHA-256")


def _add(blobs: dict[str, bytes], data: bytes) -> str:
    digest = blob_digest(data)
    blobs[digest] = data
    return digest


def _by_turn(experts: PackedExperts, row: Trajectory) -> list[bytes]:
    """So that rows share the parts before their fork."""
    ends = [(len(row.prompt_ids) + turn.end - 1) * _token_bytes(experts) for turn in row.turns[:-1]]
    return [experts.data[start:end] for start, end in pairwise([0, *ends, len(experts.data)])]


def _token_bytes(shape: ExpertsShape) -> int:
    return np.dtype(shape.dtype).itemsize * shape.layers * shape.per_token


def _length(row: Trajectory) -> int:
    return len(row.prompt_ids) + len(row.response_ids)


def _check_images(row: Trajectory) -> None:
    free = 0
    for image in row.images:
        if not free <= image.start < image.end <= _length(row):
            raise ValueError(f"the image at {image.start}:{image.end} is out of order, or outside its row")
        free = image.end
