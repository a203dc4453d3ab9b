"""A mixture of experts with random weights, small enough to build for each run."""

import shutil
from pathlib import Path

import torch
import transformers

from tests.engines.support import real_model


def build_tiny_moe(folder):
    """It has SmolLM2's tokenizer."""
    like = transformers.AutoConfig.from_pretrained(real_model())
    config = transformers.Qwen3MoeConfig(
        vocab_size=like.vocab_size,
        eos_token_id=like.eos_token_id,
        hidden_size=48,
        num_hidden_layers=4,
        num_attention_heads=2,
        num_key_value_heads=2,
        head_dim=32,
        num_experts=12,
        num_experts_per_tok=3,
        moe_intermediate_size=32,
        norm_topk_prob=True,
        # With the usual small weights, all tokens and all experts are about as likely.
        initializer_range=0.4,
    )
    torch.manual_seed(0)
    transformers.Qwen3MoeForCausalLM(config).save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(Path(real_model(), name), folder)
    return folder
