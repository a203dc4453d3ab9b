"""Gathers the files that `transformers` loads a model from.

Given a hub id, it would take a config that it failed to fetch for absent, and need a listing for shards.
"""

import json
from pathlib import Path

from gateway_service.errors import StartupError
from gateway_service.hub import ModelFolder, open_model

SETTINGS = [
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
]
OLDER_TOKENIZERS = ["vocab.json", "merges.txt", "tokenizer.model"]
IMAGE_SETTINGS = ["preprocessor_config.json", "processor_config.json"]
WEIGHTS = ["model.safetensors", "pytorch_model.bin"]


def checkpoint_folder(model: str) -> str:
    if Path(model).is_dir():
        return model
    folder = open_model(model, "config.json")
    for name in SETTINGS if folder.find("tokenizer.json") else SETTINGS + OLDER_TOKENIZERS:
        folder.find(name)
    for name in _weight_files(folder):
        if folder.find(name) is None:
            raise StartupError(f"Cannot load the model {model!r}: the Hub has no {name} for it.")
    return str(folder.path)


def image_settings_folder(model: str) -> str:
    """Apart from the rest, since only a vision model needs them."""
    if Path(model).is_dir():
        return model
    folder = open_model(model, "config.json")
    for name in IMAGE_SETTINGS:
        folder.find(name)
    return str(folder.path)


def _weight_files(folder: ModelFolder) -> list[str]:
    for name in WEIGHTS:
        if folder.find(name):
            return [name]
        if index := folder.find(f"{name}.index.json"):
            try:
                return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
            except (ValueError, LookupError, TypeError, AttributeError):
                raise StartupError(f"{index} does not list the model's shards.") from None
    return WEIGHTS[:1]
