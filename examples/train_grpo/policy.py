"""The model that is trained."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM

from gateway_service.local_engine.checkpoint import checkpoint_folder

FROZEN_LAYERS = 10


def load_policy(name: str) -> Any:
    model = AutoModelForCausalLM.from_pretrained(checkpoint_folder(name), dtype=torch.float32)
    # Spares the CPU a third of the backward pass.
    model.model.embed_tokens.requires_grad_(False)
    model.model.layers[:FROZEN_LAYERS].requires_grad_(False)
    return model
