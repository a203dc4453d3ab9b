"""A tiny Qwen3-VL with random weights, which SGLang and transformers both load, and a reference for its rows.

Its replies are noise and seldom end, so give `max_tokens`.
"""

import base64
import io
import json
import random
import shutil
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image

from tools.support.models import model_folder

MARKERS = {
    "vision_start": "<|vision_start|>",
    "vision_end": "<|vision_end|>",
    "image": "<|image_pad|>",
    "video": "<|video_pad|>",
}
TOKEN_SIDE = 32
"""An image takes one token for each square of so many pixels, and from 4 to 256 in all."""
RESIZING = {
    "processor_class": "Qwen3VLProcessor",
    "patch_size": TOKEN_SIDE // 2,
    "merge_size": 2,
    "temporal_patch_size": 2,
    "size": {"shortest_edge": 4 * TOKEN_SIDE**2, "longest_edge": 256 * TOKEN_SIDE**2},
    "image_mean": [0.5, 0.5, 0.5],
    "image_std": [0.5, 0.5, 0.5],
}
# With the usual 0.02, a wrong pixel or position would hardly move a logprob.
WEIGHT_SPREAD = 0.2


def make_vision_model(folder, seed=0, *, mixture=False):
    """With SmolLM2's vocabulary and Qwen3-VL's own template, which takes images in tool results too."""
    import torch
    import transformers

    shutil.copytree(model_folder("qwen3_vl"), folder, dirs_exist_ok=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_folder("qwen3_vl"))
    widths = {"hidden_size": 64, "intermediate_size": 96, "initializer_range": WEIGHT_SPREAD}
    text = widths | {
        "vocab_size": len(tokenizer),
        "eos_token_id": tokenizer.eos_token_id,
        "max_position_embeddings": 32768,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 10000.0,
            "mrope_section": [6, 5, 5],
            "mrope_interleaved": True,
        },
    }
    vision = widths | {
        "depth": 2,
        "num_heads": 2,
        "out_hidden_size": widths["hidden_size"],
        "num_position_embeddings": 36,
        "deepstack_visual_indexes": [0],
    }
    ids = {f"{role}_token_id": tokenizer.convert_tokens_to_ids(text) for role, text in MARKERS.items()}
    if mixture:
        text |= {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 48}
        # SGLang's mixture adds an image's features to three layers, whatever the config says.
        text["num_hidden_layers"] = 4
        vision |= {"depth": 3, "deepstack_visual_indexes": [0, 1, 2]}
    kind = transformers.Qwen3VLMoeConfig if mixture else transformers.Qwen3VLConfig
    config = kind(text_config=text, vision_config=vision, **ids)
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        network = transformers.AutoModelForImageTextToText.from_config(config)
    # Qwen's own checkpoints have the experts transposed, and SGLang reads them only so.
    weights = {
        name: weight.mT.contiguous() if ".experts." in name else weight
        for name, weight in network.state_dict().items()
    }
    network.save_pretrained(folder, state_dict=weights, save_original_format=False)
    processors = {
        "preprocessor_config.json": {"image_processor_type": "Qwen2VLImageProcessor"},
        "video_preprocessor_config.json": {"video_processor_type": "Qwen3VLVideoProcessor"},
    }
    for name, kind in processors.items():
        (Path(folder) / name).write_text(json.dumps(kind | RESIZING))
    return str(folder)


def picture(seed, width=96, height=64, kind="PNG"):
    """A file of random pixels.

    Pillow and SGLang's torchvision resize a little differently. To compare logprobs across them, take a size
    that is not resized: sides that are multiples of `TOKEN_SIDE`.
    """
    file = io.BytesIO()
    Image.frombytes("RGB", (width, height), random.Random(seed).randbytes(3 * width * height)).save(
        file, kind
    )
    return file.getvalue()


def data_url(file, media_type="image/png"):
    return f"data:{media_type};base64,{base64.b64encode(file).decode()}"


def image_inputs(model, files):
    """`pixel_values` and `image_grid_thw`, from the processor that needs no torchvision."""
    from transformers import Qwen2VLImageProcessorPil

    images = [Image.open(io.BytesIO(file)).convert("RGB") for file in files]
    return dict(Qwen2VLImageProcessorPil.from_pretrained(model)(images, return_tensors="pt"))


def token_logprobs(model, ids, files=(), start=1):
    """Of `ids[start:]`, at temperature 1, by one plain forward pass. The ids have their images expanded."""
    import torch

    network, tokens = _network(str(model)), torch.tensor([ids])
    inputs = {}
    if files:
        kinds = (tokens == network.config.image_token_id).int()
        inputs = image_inputs(model, files) | {"mm_token_type_ids": kinds}
    with torch.inference_mode():
        logits = network(tokens, logits_to_keep=len(ids) - start + 1, use_cache=False, **inputs).logits
    return logits[0, :-1].log_softmax(-1).gather(1, tokens[0, start:, None])[:, 0].tolist()


def row_logprobs(model, row, files=None):
    """As `row.response_logprobs` should be at temperature 1. `files` stand in for the row's own images."""
    files = [image.data for image in row.images] if files is None else files
    logprobs = token_logprobs(model, row.prompt_ids + row.response_ids, files, len(row.prompt_ids))
    return [value if trained else 0.0 for value, trained in zip(logprobs, row.response_mask, strict=True)]


def row_experts(model, row):
    """As `row.routed_experts` should be, each token's in order."""
    network, chosen = _network(str(model)), []
    with ExitStack() as hooks:
        for layer in network.model.language_model.layers:
            hooks.enter_context(
                layer.mlp.experts.register_forward_pre_hook(lambda _, got: chosen.append(got[1]))
            )
        row_logprobs(model, row)
    return np.sort(np.stack(chosen, axis=1)[:-1])


@cache
def _network(model):
    import torch
    from transformers import AutoModelForImageTextToText

    return AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32).eval()
