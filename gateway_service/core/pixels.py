"""What an image's file holds. Its header is quick to read, and its pixels are not."""

from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO

import PIL.Image
from msgspec import Struct

from client_sdk.blobs import blob_digest
from gateway_service.core.conversation import Image
from gateway_service.errors import InvalidRequest

FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
# The engines' processors fail on a narrower one.
MAX_ASPECT_RATIO = 200


class ImageLimits(Struct, frozen=True, kw_only=True):
    bytes: int
    pixels: int
    count: int


def describe(data: bytes, path: str, limits: ImageLimits) -> Image:
    if len(data) > limits.bytes:
        problem = f"has {len(data)} bytes, and the limit is {limits.bytes} (--max-image-bytes)"
        raise image_refusal(path, problem)
    with _opened(data, path) as opened:
        # Cameras write JPEGs with a preview inside, which Pillow takes for a format with several frames.
        is_jpeg = opened.format in ("JPEG", "MPO")
        kind = "jpeg" if is_jpeg else str(opened.format).lower()
        width, height = opened.size
        is_animated = not is_jpeg and getattr(opened, "is_animated", False)
    if width * height > limits.pixels:
        problem = f"has {width}x{height} pixels, and the limit is {limits.pixels} (--max-image-pixels)"
        raise image_refusal(path, problem)
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        problem = (
            f"has {width}x{height} pixels, and one side may be at most {MAX_ASPECT_RATIO} times the other"
        )
        raise image_refusal(path, problem)
    if is_animated:
        raise image_refusal(path, "is animated. Send each frame that the model is to see as an image")
    return Image(blob_digest(data), f"image/{kind}", width, height)


def is_transparent(data: bytes, path: str) -> bool:
    """In any pixel. This reads them all, and so refuses a file that is not whole."""
    with _opened(data, path) as opened:
        opened.load()
        if not opened.has_transparency_data:
            return False
        return opened.convert("RGBA").getchannel("A").getextrema() != (255, 255)


def plain_png(width: int, height: int) -> bytes:
    file = BytesIO()
    PIL.Image.new("RGB", (width, height), "teal").save(file, "PNG")
    return file.getvalue()


def image_refusal(path: str, problem: str) -> InvalidRequest:
    return InvalidRequest(f"`{path}`: the image {problem}.", path)


@contextmanager
def _opened(data: bytes, path: str) -> Iterator[PIL.Image.Image]:
    try:
        with PIL.Image.open(BytesIO(data), formats=FORMATS) as opened:
            yield opened
    except PIL.UnidentifiedImageError:
        raise image_refusal(path, "is broken, or is no PNG, JPEG, WebP or GIF") from None
    except PIL.Image.DecompressionBombError:
        raise image_refusal(path, "has too many pixels to be opened") from None
    except Exception as error:  # Each decoder has its own ways to fail.
        raise image_refusal(path, f"is broken ({str(error)[:100]})") from None
