"""A row's large values: images and routed experts. They are stored and sent once each, by digest."""

from base64 import b64encode
from collections.abc import Mapping
from hashlib import sha256
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

Blobs = Mapping[str, bytes]
ExpertType = Literal["u1", "<u2", "<i4"]
Size = Annotated[int, Meta(ge=1)]


def blob_digest(data: bytes) -> str:
    return sha256(data).hexdigest()


class ImageSpan(Struct, frozen=True):
    """The image fills `(prompt_ids + response_ids)[start:end]`."""

    digest: str
    media_type: str
    start: int
    end: int

    def filled(self, blobs: Blobs) -> "RowImage":
        return RowImage(self.digest, self.media_type, self.start, self.end, blobs[self.digest])


class RowImage(ImageSpan, frozen=True):
    """An image that the model saw, with the bytes of its file."""

    data: bytes

    def __repr__(self) -> str:
        return f"<{self.media_type} of {len(self.data)} bytes at {self.start}:{self.end}>"


def data_url(image: RowImage) -> str:
    return f"data:{image.media_type};base64,{b64encode(image.data).decode()}"


class ExpertsShape(Struct, frozen=True):
    dtype: ExpertType
    layers: Size
    per_token: Size


class StoredExperts(ExpertsShape, frozen=True):
    digests: tuple[str, ...]
    """Of the blobs that make up the array, in order."""

    def filled(self, blobs: Blobs) -> "PackedExperts":
        data = b"".join(blobs[digest] for digest in self.digests)
        return PackedExperts(self.dtype, self.layers, self.per_token, data)


class PackedExperts(ExpertsShape, frozen=True):
    """Bytes, unlike an array, can be compared and saved with the rest of a row."""

    data: bytes

    def array(self) -> NDArray[np.integer]:
        return np.frombuffer(self.data, self.dtype).reshape(-1, self.layers, self.per_token)

    def __repr__(self) -> str:
        return f"<experts of the shape {self.array().shape}>"
