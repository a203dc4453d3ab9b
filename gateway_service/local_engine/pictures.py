"""A prompt's images: read from their data URLs, and placed among its ids."""

import base64
import io
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from typing import Any, NamedTuple

from PIL import Image, ImageOps, UnidentifiedImageError

from gateway_service.errors import InvalidRequest

FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
MAX_PIXELS = 2**26
KNOWN_GRIDS = 4096
_DATA_URL = re.compile(r"data:image/[\w.+-]+;base64,")


@dataclass(frozen=True, eq=False)
class Picture:
    start: int
    rows: int
    columns: int
    inputs: Callable[[], Any]
    """Made when they are needed, since a cached prefix covers most of a prompt's images."""

    @property
    def end(self) -> int:
        return self.start + self.rows * self.columns

    def offsets(self, start: int, end: int) -> range:
        """Of its tokens that lie between those two positions of the prompt."""
        return range(max(start, self.start) - self.start, min(end, self.end) - self.start)


class Prompt(NamedTuple):
    ids: list[int]
    """With each placeholder repeated for all of its image's tokens."""
    keys: list[int]
    """What caches compare: the same, but an image's tokens are a negative number made of its digest."""
    pictures: Sequence[Picture] = ()


class PictureReader:
    def __init__(self, processor: Any, placeholder: int) -> None:
        self._processor, self._placeholder = processor, placeholder
        self._grids: dict[bytes, tuple[int, int]] = {}

    def prompt(self, ids: list[int], urls: Sequence[str]) -> Prompt:
        places = [at for at, token in enumerate(ids) if token == self._placeholder]
        if len(places) != len(urls):
            raise InvalidRequest(
                f"input_ids has {len(places)} image placeholders, and image_data has {len(urls)} images."
            )
        keys: list[int] = []
        pictures, done = [], 0
        for index, (place, url) in enumerate(zip(places, urls, strict=True)):
            try:
                file = _file_in(url)
                digest = sha256(file).digest()
                rows, columns = self._grid(file, digest)
            except Exception as error:  # Each of Pillow's decoders has errors of its own.
                raise InvalidRequest(f"image_data[{index}] cannot be read: {error}.") from None
            keys += ids[done:place]
            pictures.append(Picture(len(keys), rows, columns, partial(image_inputs, self._processor, [file])))
            keys += [-1 - int.from_bytes(digest)] * (rows * columns)
            done = place + 1
        keys += ids[done:]
        return Prompt([self._placeholder if key < 0 else key for key in keys], keys, pictures)

    def _grid(self, file: bytes, digest: bytes) -> tuple[int, int]:
        """The whole file is decoded once, so that a broken one fails only its own request."""
        if (grid := self._grids.get(digest)) is None:
            [patches] = image_inputs(self._processor, [file])["image_grid_thw"]
            _, rows, columns = (patches // self._processor.merge_size).tolist()
            if len(self._grids) >= KNOWN_GRIDS:
                self._grids.clear()
            grid = self._grids[digest] = rows, columns
        return grid


def image_inputs(processor: Any, files: Sequence[bytes]) -> Any:
    """`pixel_values` and `image_grid_thw`."""
    return processor([_upright(file) for file in files], return_tensors="pt")


def _file_in(url: str) -> bytes:
    if not (header := _DATA_URL.match(url)):
        raise ValueError("it is no base64 data URL, and this engine opens no other URL and no path")
    return base64.b64decode(url[header.end() :], validate=True)


def _upright(file: bytes) -> Image.Image:
    """As SGLang reads it: turned as its EXIF says, and with its transparency dropped."""
    try:
        image = Image.open(io.BytesIO(file), formats=FORMATS)
    except UnidentifiedImageError:
        raise ValueError(f"it is none of {', '.join(FORMATS)}") from None
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(f"it has over {MAX_PIXELS} pixels")
    return ImageOps.exif_transpose(image).convert("RGB")
