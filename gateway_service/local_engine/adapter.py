"""A LoRA adapter, read from the folder that PEFT saves."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from uuid import uuid4

import msgspec
import torch
from msgspec import Struct
from safetensors import SafetensorError
from safetensors.torch import load_file

from gateway_service.errors import StartupError

_TENSOR_NAME = re.compile(r"base_model\.model\.(.+)\.lora_[AB]\.weight")
# These change what the adapter computes, and leave no trace in its tensors.
_VARIANTS = re.compile(r"use_(?!rslora$).*|alora_invocation_tokens|layer_replication|arrow_config")
_STARTS_THAT_CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


class Update(NamedTuple):
    """A linear layer's output gains `input @ down @ up`."""

    down: torch.Tensor
    up: torch.Tensor


@dataclass(frozen=True, eq=False)
class Adapter:
    name: str
    folder: str
    updates: Mapping[str, Update]
    """By the name of the layer."""
    id: str = field(default_factory=lambda: uuid4().hex)
    """New at each load, since a trainer puts new weights under an old name and folder."""


class _Config(Struct):
    peft_type: str
    r: int
    lora_alpha: float
    use_rslora: bool = False
    rank_pattern: dict[str, int] | None = None
    alpha_pattern: dict[str, float] | None = None
    init_lora_weights: bool | str = True


def read_adapter(name: str, folder: str, device: torch.device) -> Adapter:
    try:
        config = _read_config(Path(folder) / "adapter_config.json")
        tensors = load_file(Path(folder) / "adapter_model.safetensors")
        updates = {layer: _update(layer, tensors, config, device) for layer in _layers_in(tensors)}
    except (OSError, ValueError, re.error, msgspec.DecodeError, SafetensorError) as error:
        raise StartupError(f"Cannot load the adapter {name!r} from {folder!r}: {error}.") from None
    return Adapter(name, folder, updates)


def _read_config(file: Path) -> _Config:
    settings = msgspec.json.decode(file.read_bytes(), type=dict[str, Any])
    config = msgspec.convert(settings, _Config)
    unsupported = [key for key, value in settings.items() if value and _VARIANTS.fullmatch(key)]
    if config.peft_type != "LORA":
        unsupported.append("peft_type")
    if str(config.init_lora_weights).lower().startswith(_STARTS_THAT_CHANGE_THE_BASE):
        unsupported.append("init_lora_weights")
    if unsupported:
        key = unsupported[0]
        raise ValueError(f"only plain LoRA is supported, and its `{key}` is {settings[key]!r}")
    return config


def _layers_in(tensors: Mapping[str, torch.Tensor]) -> list[str]:
    layers = set()
    for name in tensors:
        if not (match := _TENSOR_NAME.fullmatch(name)):
            raise ValueError(f"only LoRA on linear layers is supported, and it holds {name}")
        layers.add(match[1])
    if not layers:
        raise ValueError("it holds no weights")
    return sorted(layers)


def _update(layer: str, tensors: Mapping[str, torch.Tensor], config: _Config, device: torch.device) -> Update:
    rank = _setting_for(layer, config.rank_pattern, config.r)
    alpha = _setting_for(layer, config.alpha_pattern, config.lora_alpha)
    down, up = (tensors.get(f"base_model.model.{layer}.lora_{half}.weight") for half in "AB")
    if down is None or up is None or not rank or not down.shape[:-1] == up.shape[1:] == (rank,):
        raise ValueError(f"{layer} lacks a lora_A and a lora_B of rank {rank}")
    scale = alpha / (rank**0.5 if config.use_rslora else rank)
    # Copied, since the tensors are views of a file that the trainer may write again.
    update = Update(down.T.to(device, torch.float32, copy=True), up.T.to(device, torch.float32) * scale)
    if not all(half.isfinite().all() for half in update):
        raise ValueError(f"the weights of {layer} hold a NaN or an infinity")
    return update


def _setting_for(layer: str, patterns: Mapping[str, float] | None, default: float) -> float:
    for pattern, value in (patterns or {}).items():
        if re.fullmatch(rf"(.*\.)?({pattern})", layer):
            return value
    return default
