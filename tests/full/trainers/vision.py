"""Rows with images for the tiny vision model, whose logprobs are those of a plain forward pass."""

from io import BytesIO

from PIL import Image
from transformers import AutoConfig

from tests.engines.tiny_vision import picture, row_logprobs
from tests.export.rich_rows import with_images
from tests.export.support import row


def pictured(model, **fields):
    """An image in the prompt, and one of as many tokens and another shape between two replies."""
    config = AutoConfig.from_pretrained(model)
    image = [config.vision_start_token_id, *[config.image_token_id] * 6, config.vision_end_token_id]
    plain = row([101, *image, 102], [103, 104, *image, 105, 106], [1, 1, *[0] * 8, 1, 1], **fields)
    seen = with_images(plain, picture(0, 96, 64), picture(1, 64, 96), image_id=config.image_token_id)
    seen.response_logprobs = row_logprobs(model, seen)
    return seen


def opened(seen):
    return [Image.open(BytesIO(image.data)) for image in seen.images]
