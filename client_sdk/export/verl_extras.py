"""Images, routed experts and a teacher's logprobs in verl's fields, for one row at a time."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from client_sdk.columns import SAMPLING_MASK, TEACHER_LOGPROBS
from client_sdk.export.arrays import Arrays
from client_sdk.export.images import GRID, Vision, image_flags
from client_sdk.export.libraries import importing
from client_sdk.export.rows import TrainingRow

REFUSED = {SAMPLING_MASK.name: "verl scores each token over the whole vocabulary"}
OWN_PROCESSOR = "Pass processor=verl.utils.hf_processor(MODEL)"


def token_arrays(row: TrainingRow) -> Arrays:
    """One item for each of the row's ids. The last token has no experts and no next token, so it gets 0."""
    arrays: Arrays = {}
    if (experts := row.trajectory.routed_experts) is not None:
        arrays["routed_experts"] = np.pad(experts.astype(np.int16), ((0, 1), (0, 0), (0, 0)))
    if (logprobs := row.columns.get(TEACHER_LOGPROBS)) is not None:
        unshifted = [0.0] * len(row.prompt_ids) + logprobs
        arrays["teacher_ids"] = np.array([*row.ids[1:], 0], np.int32)[:, None]
        arrays["teacher_logprobs"] = np.array([*unshifted[1:], 0], np.float32)[:, None]
    return arrays


def multi_modal_inputs(row: TrainingRow, vision: Vision) -> dict[str, Any]:
    inputs = vision.inputs(row)
    if GRID in inputs:
        if not has_rope(vision):
            raise ValueError(f"The processor lacks get_rope_index, for the position ids. {OWN_PROCESSOR}.")
        frames, height, width = inputs[GRID].unbind(1)
        inputs["images_seqlens"] = (height * width).repeat_interleave(frames)
    return inputs


def has_rope(vision: Vision) -> bool:
    return hasattr(vision.processor, "get_rope_index")


def position_ids(row: TrainingRow, inputs: dict[str, Any], vision: Vision) -> NDArray[np.int64]:
    """For a model with M-RoPE, also in a row without images: the text's, then time, height and width."""
    text = np.arange(len(row.prompt_ids) + len(row.response_ids), dtype=np.int64)
    if not has_rope(vision):
        return text
    with importing("torch", "An export to verl"):
        import torch

    ids = torch.tensor([row.ids])
    positions, _ = vision.processor.get_rope_index(
        input_ids=ids,
        attention_mask=torch.ones_like(ids),
        mm_token_type_ids=torch.from_numpy(image_flags(row))[None],
        image_grid_thw=inputs.get(GRID),
    )
    return np.vstack([text, positions[:, 0].numpy()])
