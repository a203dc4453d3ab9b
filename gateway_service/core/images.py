"""An image's file, and the ids that it fills in a prompt."""

from collections.abc import Iterable, Sequence

import msgspec
from msgspec import Struct

from client_sdk.blobs import ImageSpan
from gateway_service.core.conversation import Image


class ImageFile(Struct, frozen=True):
    """An image where it lies in a request. Each request brings all of its own, so no replica keeps any."""

    image: Image
    path: str
    base64: memoryview
    """The inside of a JSON string, which may have escapes. It goes to the engine as it is."""


def file_bytes(base64: memoryview) -> bytes:
    return msgspec.json.decode(b"".join((b'"', base64, b'"')), type=bytes)


class Marker(Struct, frozen=True):
    """The ids of a short text with one image. The text is spelled as no tokenizer would spell it."""

    before: Sequence[int]
    placeholder: int
    after: Sequence[int]

    def ids(self, image_tokens: int = 1) -> list[int]:
        return [*self.before, *[self.placeholder] * image_tokens, *self.after]


def expand(
    ids: Sequence[int], placeholder: int, images: Iterable[tuple[Image, int]], offset: int
) -> tuple[list[int], list[ImageSpan]]:
    """Each placeholder as often as its image has tokens. `offset` is the place of `ids` in their prompt."""
    expanded: list[int] = []
    spans, done = [], 0
    for image, tokens in images:
        at = ids.index(placeholder, done)
        expanded += ids[done:at]
        start = offset + len(expanded)
        spans.append(ImageSpan(image.digest, image.media_type, start, start + tokens))
        expanded += [placeholder] * tokens
        done = at + 1
    return [*expanded, *ids[done:]], spans


def collapse(ids: Sequence[int], spans: Iterable[ImageSpan], offset: int) -> list[int]:
    """The reverse of `expand`."""
    collapsed: list[int] = []
    done = 0
    for span in spans:
        collapsed += ids[done : span.start - offset + 1]
        done = span.end - offset
    return [*collapsed, *ids[done:]]
