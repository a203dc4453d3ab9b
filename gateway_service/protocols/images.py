"""Images in a request. They are taken only inline: the gateway fetches nothing."""

import re
from collections.abc import Callable

import msgspec
from msgspec import Raw, Struct

from gateway_service.core.conversation import Image, Role, Text
from gateway_service.core.decoding import from_base64
from gateway_service.core.images import ImageFile, respelled
from gateway_service.core.notes import Note
from gateway_service.core.pixels import describe, image_refusal
from gateway_service.errors import InvalidRequest
from gateway_service.protocols.reader import Reader

IMAGE_NOTE = "[An image was left out: this model reads text only.]"
_DATA_URL = re.compile(rb'"data:[^,"]{0,256};base64,', re.IGNORECASE)


class SentImage(Struct, frozen=True):
    """An image part. Nothing in it is looked at unless the model takes images."""

    path: str
    source: Raw
    find_base64: Callable[[Raw, str], memoryview]
    any_alphabet: bool = False
    """Its base64 may be URL-safe or unpadded."""


def take_image(sent: SentImage, role: Role, reader: Reader) -> Text | Image:
    if reader.replace_images:
        reader.note(Note.IMAGE_REPLACED)
        return Text(IMAGE_NOTE)
    if reader.image_limits is None:
        raise InvalidRequest(
            f"`{sent.path}` is an image, and this gateway takes text only. "
            "Start it with --replace-images to swap each image for a short note.",
            sent.path,
        )
    if role not in ("user", "tool"):
        raise image_refusal(sent.path, "can only be in a user's message or a tool's result")
    # Agents change a message around its image, as when they move a cache mark.
    base64 = Raw(sent.find_base64(sent.source, sent.path))
    return reader.one(base64, _read_any_alphabet if sent.any_alphabet else _read, sent.path)


def in_data_url(url: Raw, path: str) -> memoryview:
    if (header := _DATA_URL.match(memoryview(url))) is None:
        raise not_inline(path, "as a URL of the form data:image/png;base64,DATA")
    return memoryview(url)[header.end() : -1]


def in_string(text: Raw, path: str) -> memoryview:
    if bytes(memoryview(text)[:1]) != b'"':
        raise image_refusal(path, "needs its data as a string of base64")
    return memoryview(text)[1:-1]


def not_inline(path: str, form: str) -> InvalidRequest:
    return image_refusal(path, f"is not inline, and the gateway fetches no URL or file. Inline it, {form}")


def _read_any_alphabet(raw: Raw, path: str, reader: Reader) -> Image:
    return _read(raw, path, reader, any_alphabet=True)


def _read(raw: Raw, path: str, reader: Reader, *, any_alphabet: bool = False) -> Image:
    assert reader.image_limits
    sent = memoryview(raw)
    try:
        standard = respelled(sent) if any_alphabet else sent
        data = from_base64(standard)
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise image_refusal(path, "is broken: its data is not base64, padded and on one line") from None
    image = describe(data, path, reader.image_limits)
    reader.attach([ImageFile(image, path, sent, needs_respelling=any_alphabet and standard != sent)])
    return image
