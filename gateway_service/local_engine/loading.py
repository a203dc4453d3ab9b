"""A model's parts, loaded by `transformers`."""

from typing import Any

import torch
import transformers

from gateway_service.errors import StartupError
from gateway_service.local_engine.checkpoint import checkpoint_folder, image_settings_folder

VISION_MODELS = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe")


def sees_images(config: Any) -> bool:
    return config.model_type in VISION_MODELS


def load_model(name: str) -> Any:
    folder = checkpoint_folder(name)
    kind: Any = transformers.AutoModelForCausalLM
    if sees_images(_load(transformers.AutoConfig, name, folder)):
        kind = transformers.AutoModelForImageTextToText
    network, report = _load(kind, name, folder, dtype=torch.float32, output_loading_info=True)
    # transformers would fill the gaps with random numbers.
    if missing := report["missing_keys"]:
        raise StartupError(f"The checkpoint {name!r} lacks weights, such as {min(missing)}.")
    return network.to("cuda" if torch.cuda.is_available() else "cpu").eval()


def load_tokenizer(name: str) -> Any:
    return _load(transformers.AutoTokenizer, name, checkpoint_folder(name))


def load_image_processor(name: str) -> Any:
    """All the vision models have this one. Its default form would need torchvision."""
    return _load(transformers.Qwen2VLImageProcessorPil, name, image_settings_folder(name))


def _load(kind: Any, name: str, folder: str, **options: Any) -> Any:
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    try:
        return kind.from_pretrained(folder, **options)
    except Exception as error:  # Each library on the way has errors of its own.
        cause = str(error).strip().partition("\n")[0][:200].rstrip(".")
        raise StartupError(f"Cannot load the model {name!r} ({cause}). Give a hub id or a folder.") from None
