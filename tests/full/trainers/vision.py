"""The tiny vision model, and rows whose logprobs are those of a plain forward pass.

verl's environment cannot build them, so the main one does: `python -m tests.full.trainers.vision FOLDER`.
"""

import sys
from io import BytesIO
from pathlib import Path

from msgspec import structs
from PIL import Image

from client_sdk import Batch
from tests.export.rich_rows import with_images
from tests.export.support import episode, row

ROWS = ("pictured", "swapped", "plain")


def save(folder):
    from transformers import AutoConfig

    from tests.engines.tiny_vision import make_vision_model, picture, row_logprobs

    config = AutoConfig.from_pretrained(make_vision_model(folder))
    image = [config.vision_start_token_id, *[config.image_token_id] * 6, config.vision_end_token_id]
    ids = row([101, *image, 102], [103, 104, *image, 105, 106], [1, 1, *[0] * 8, 1, 1])
    files = picture(0, 96, 64), picture(1, 64, 96)
    rows = [*(with_images(ids, *files[::step], image_id=config.image_token_id) for step in (1, -1)), row()]
    for one in rows:
        one.response_logprobs = row_logprobs(folder, one)
    Batch([episode(1.0, *rows)]).save(Path(folder, "rows.jsonl"))


def saved_row(model, name="pictured", **fields):
    """By default, with an image in the prompt, and one of another shape between two replies."""
    rows = Batch.load(Path(model, "rows.jsonl")).episodes[0].trajectories
    return structs.replace(rows[ROWS.index(name)], **fields)


def opened(seen):
    return [Image.open(BytesIO(image.data)) for image in seen.images]


if __name__ == "__main__":
    save(sys.argv[1])
