"""A real LoRA adapter, and the check that a gateway samples from it. For any engine that runs the model."""

import asyncio
import json
from dataclasses import dataclass
from pathlib import Path

from tests.engines.real_model import converse
from tools.support.gateway import trained_ids, user

RANK, ALPHA = 8, 16
TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj"]
# Enough to move logprobs by far more than the tolerance, and little enough that the model still talks.
SPREAD = 0.03
TOLERANCE = 1e-3


@dataclass
class Adapter:
    folder: str
    """As PEFT saves one: what an engine loads."""
    merged: str
    """The model with the adapter added to its weights: the reference, which needs no LoRA code."""
    base: str


def make_adapter(model, folder, seed=0):
    """Random weights for the attention of every layer of the model in the folder `model`."""
    import torch
    from safetensors.torch import save_file
    from transformers import AutoModelForCausalLM

    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    chance, tensors = torch.Generator().manual_seed(seed), {}
    for name, layer in network.named_modules():
        if name.rpartition(".")[2] in TARGETS:
            down = torch.randn(RANK, layer.in_features, generator=chance) * SPREAD
            up = torch.randn(layer.out_features, RANK, generator=chance) * SPREAD
            tensors[f"base_model.model.{name}.lora_A.weight"] = down
            tensors[f"base_model.model.{name}.lora_B.weight"] = up
            layer.weight.data += ALPHA / RANK * up @ down
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": str(model),
        "r": RANK,
        "lora_alpha": ALPHA,
        "target_modules": TARGETS,
        "bias": "none",
    }
    saved, merged = Path(folder) / "adapter", Path(folder) / "merged"
    saved.mkdir(parents=True)
    (saved / "adapter_config.json").write_text(json.dumps(config))
    save_file(tensors, saved / "adapter_model.safetensors")
    network.save_pretrained(merged)
    return Adapter(str(saved), str(merged), str(model))


async def assert_samples_the_adapter(gateway, name, adapter):
    """Sessions with and without the adapter run side by side on equal prompts, as if to share a cache."""
    from gateway_service.local_engine.scoring import largest_logprob_gap

    whole, streamed, plain = await asyncio.gather(
        _two_turns(gateway, stream=False, adapter=name),
        _two_turns(gateway, stream=True, adapter=name),
        _two_turns(gateway, stream=False),
    )
    adapted = [whole, streamed]
    assert [turn.adapter for row in (*adapted, plain) for turn in row.turns] == [name] * 4 + [None] * 2
    gap = largest_logprob_gap(adapter.merged, adapted)
    gap_to_base = min(largest_logprob_gap(adapter.base, [row]) for row in adapted)
    tokens = sum(len(trained_ids(row)) for row in adapted)
    print(f"Over {tokens} tokens: {gap:.1e} from the adapted model, {gap_to_base:.1e} from the base")
    assert gap < TOLERANCE
    assert gap_to_base > 10 * TOLERANCE
    assert largest_logprob_gap(adapter.base, [plain]) < TOLERANCE


async def assert_refuses_the_adapter(gateway, name):
    session = await gateway.session(adapter=name)
    for stream in (False, True):
        response = await session.ask([user("Hello!")], stream=stream, max_tokens=1)
        assert (response.status, response.json["error"]["code"]) == (409, "adapter_not_found"), response.body
        assert name in response.json["error"]["message"]
    assert (await session.summary())["turns"] == 0


async def _two_turns(gateway, *, stream, **options):
    session = await gateway.session(sampling={"temperature": 1, "max_tokens": 6}, **options)
    return await converse(session, ["Name a colour.", "Why?"], stream=stream)
