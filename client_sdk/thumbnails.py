"""An image in a terminal, as coloured half blocks. No byte of its file reaches the terminal."""

import io
from collections.abc import Iterator
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from rich.color import Color
from rich.style import Style
from rich.text import Text

RASTER_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
MAX_PIXELS = 2**26
BLOCK = "▀"
"""Its colour is one pixel, and its background the one below."""


class Thumbnail(NamedTuple):
    size: tuple[int, int]
    """Of the whole image."""
    pixels: NDArray[np.uint8]

    def lines(self) -> Iterator[Text]:
        rows = [[Color.from_rgb(*pixel) for pixel in row] for row in self.pixels.tolist()]
        for upper, lower in zip_longest(rows[::2], rows[1::2], fillvalue=()):
            styles = (Style(color=top, bgcolor=bottom) for top, bottom in zip_longest(upper, lower))
            yield Text.assemble(*((BLOCK, style) for style in styles))


def thumbnail(file: bytes, width: int, height: int) -> Thumbnail | None:
    """None for a file that cannot be read, and without Pillow, which the plain install lacks."""
    try:
        from PIL import Image

        with Image.open(io.BytesIO(file), formats=RASTER_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                return None
            small = image.convert("RGB")
            small.thumbnail((width, height))
            return Thumbnail(image.size, np.asarray(small))
    except Exception:  # Each decoder has errors of its own.
        return None
