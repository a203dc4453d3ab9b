"""A row's images, as the tensors that a model takes. Only this needs Pillow and the model's processor."""

from collections.abc import Mapping
from io import BytesIO
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from client_sdk.export.extras import name_of
from client_sdk.export.libraries import importing
from client_sdk.export.rows import TrainingRow

GRID = "image_grid_thw"


class Vision(Struct, frozen=True):
    processor: Any
    """Of transformers: the model's, or its `image_processor`."""
    way_out: str = "Pass processor=AutoProcessor.from_pretrained(MODEL)"
    """If there is none, or it is something else."""
    resizing: Mapping[str, Any] = {}

    def inputs(self, row: TrainingRow) -> dict[str, Any]:
        """Such as `pixel_values` and `image_grid_thw`. Empty for a row without images."""
        if not row.trajectory.images:
            return {}
        if self.processor is None:
            raise ValueError(
                f"{name_of(row.episode)} has images, which the trainer takes as tensors. {self.way_out}."
            )
        inputs = self.tensors(pictures(row))
        if GRID in inputs:
            for image, tokens in zip(row.trajectory.images, self.token_counts(inputs), strict=True):
                if tokens != image.end - image.start:
                    raise ValueError(
                        f"{name_of(row.episode)} has an image of {image.end - image.start} tokens, of which "
                        f"the processor makes {tokens}. Give it the engine's limits on pixels."
                    )
        return inputs

    def tensors(self, images: list[Any]) -> dict[str, Any]:
        with importing("torch", "Exporting images as tensors"):
            import torch  # noqa: F401

        return dict(self._image_processor(images=images, return_tensors="pt", **self.resizing))

    def token_counts(self, inputs: Mapping[str, Any]) -> list[int]:
        counts: list[int] = (inputs[GRID].prod(-1) // self._image_processor.merge_size**2).tolist()
        return counts

    @property
    def _image_processor(self) -> Any:
        found = getattr(self.processor, "image_processor", self.processor)
        if not hasattr(found, "preprocess"):
            raise TypeError(f"A {type(found).__name__} is no processor of images. {self.way_out}.")
        return found


def pictures(row: TrainingRow) -> list[Any]:
    """Upright and without transparency, as SGLang opens them."""
    with importing("pillow", "Exporting images"):
        from PIL import Image, ImageOps

    opened = (Image.open(BytesIO(image.data)) for image in row.trajectory.images)
    return [ImageOps.exif_transpose(image).convert("RGB") for image in opened]


def image_flags(row: TrainingRow) -> NDArray[np.int64]:
    """For each of its ids, whether an image fills it: what transformers calls `mm_token_type_ids`."""
    flags = np.zeros(len(row.prompt_ids) + len(row.response_ids), np.int64)
    for image in row.trajectory.images:
        flags[image.start : image.end] = 1
    return flags
