"""An image's file, and the ids that it fills in a prompt."""

from collections.abc import Iterable, Sequence

import msgspec
from msgspec import Struct

from client_sdk.blobs import ImageSpan
from gateway_service.core.conversation import Image
from gateway_service.core.tokens import ID_BYTES

_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")


class ImageFile(Struct, frozen=True):
    """An image where it lies in a request. Each request brings all of its own, so no replica keeps any."""

    image: Image
    path: str
    base64: memoryview
    """The inside of a JSON string, which may have escapes."""
    needs_respelling: bool = False
    """It may be URL-safe or unpadded, which engines do not take."""
    is_transparent: bool = False
    """Looked for only where a session first meets the image."""

    def standard_base64(self) -> memoryview:
        return respelled(self.base64) if self.needs_respelling else self.base64


def respelled(base64: memoryview) -> memoryview:
    """A copy in the standard alphabet, padded."""
    text = bytes(base64)
    if b"\\" in text:
        text = msgspec.json.decode(b'"%b"' % text, type=str).encode()
    return memoryview(text.translate(_FROM_URL_SAFE) + b"=" * (-len(text) % 4))


def may_hold_images(body: bytes) -> bool:
    """One of these words stands beside each inline image. A huge body without any can be refused unread."""
    return any(word in body for word in (b"base64", b"inlineData", b"inline_data"))


class Marker(Struct, frozen=True):
    """The ids of a short text with one image. The text is spelled as no tokenizer would spell it."""

    before: Sequence[int]
    placeholder: int
    after: Sequence[int]

    def ids(self, image_tokens: int = 1) -> list[int]:
        return [*self.before, *[self.placeholder] * image_tokens, *self.after]


class PromptImages(Struct, frozen=True):
    files: Sequence[ImageFile]
    """One for each placeholder in the prompt, in order."""
    tokens: int
    """How many ids they fill together."""
    marker: Marker
    placeholder_ids: frozenset[int]


def spans_in(
    ids: Sequence[int], placeholder: int, images: Iterable[tuple[Image, int]], start: int
) -> list[ImageSpan]:
    """`ids` begin at `start`, and have one placeholder for each image. Each comes with its tokens."""
    spans, at = [], -1
    for image, tokens in images:
        at = ids.index(placeholder, at + 1)
        spans.append(ImageSpan(image.digest, image.media_type, start + at, start + at + tokens))
        start += tokens - 1
    return spans


def added_tokens(spans: Iterable[ImageSpan]) -> int:
    """Beyond one placeholder each."""
    return sum(span.end - span.start - 1 for span in spans)


def expanded(packed: bytes, spans: Iterable[ImageSpan], start: int) -> bytes:
    """Packed ids that begin at `start`, with each placeholder as often as its span is long."""
    parts: list[bytes] = []
    done = 0
    for span in spans:
        at, tokens = (span.start - start) * ID_BYTES, span.end - span.start
        parts += packed[done:at], packed[at : at + ID_BYTES] * tokens
        done, start = at + ID_BYTES, start + tokens - 1
    return b"".join([*parts, packed[done:]])
