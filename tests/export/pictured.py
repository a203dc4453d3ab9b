"""A row with real images, and a processor that agrees with it. verl's environment cannot import this."""

from types import SimpleNamespace

from tests.engines.tiny_vision import RESIZING, picture
from tests.export.rich_rows import IMAGE_ID, with_images
from tests.export.support import row

SQUARE, WIDE = picture(0, 64, 64), picture(1, 96, 64)


def pictured(first=SQUARE):
    response, mask = [3, 4, *[IMAGE_ID] * 6, 5], [1, *[0] * 7, 1]
    return with_images(row([1, *[IMAGE_ID] * 4, 2], response, mask), first, WIDE)


def tiny_processor():
    from transformers import Qwen2VLImageProcessorPil

    settings = {name: value for name, value in RESIZING.items() if name != "processor_class"}
    return SimpleNamespace(image_processor=Qwen2VLImageProcessorPil(**settings), image_token_id=IMAGE_ID)
