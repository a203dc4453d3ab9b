"""A tiny random model, new weights for it, and the logprobs that a trainer would compute."""

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from gateway_service.local_engine.checkpoint import checkpoint_folder

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ADMIN_KEY = "admin"
TOLERANCE = 1e-3
RANK = 4
TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj"]


def save_tiny_model(folder):
    torch.set_num_threads(1)
    AutoTokenizer.from_pretrained(checkpoint_folder(MODEL)).save_pretrained(folder)
    random_model(seed=0).save_pretrained(folder)
    return str(folder)


def random_model(seed):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=49152, eos_token_id=2, initializer_range=0.3, **sizes))


def random_lora(**settings):
    """Unlike a usual new adapter, it changes the model from the start."""
    plain = {"r": RANK, "target_modules": TARGETS, "init_lora_weights": False, "task_type": "CAUSAL_LM"}
    return LoraConfig(**plain | settings)


def adapted_model(seed):
    base = random_model(seed=0)
    torch.manual_seed(seed)
    return get_peft_model(base, random_lora())


def assert_sampled_from(network, rows, *, temperature, and_not):
    """A row is its ids, with the mask and the logprobs of those at its end."""

    def gap_to(weights):
        return max(_largest_gap(weights, temperature, *row) for row in rows)

    gap, other_gap = gap_to(network), min(map(gap_to, and_not))
    print(f"{len(rows)} rows: {gap:.1e} from their weights, {other_gap:.1e} from the nearest others")
    assert gap < TOLERANCE
    assert other_gap > 10 * TOLERANCE


@torch.no_grad()
def _largest_gap(network, temperature, ids, mask, logprobs):
    ids, mask, logprobs = map(torch.as_tensor, (ids, mask, logprobs))
    scores = (network(ids[None]).logits[0] / temperature).log_softmax(-1)
    positions = mask.nonzero()[:, 0] + len(ids) - len(mask)
    return (scores[positions - 1, ids[positions]] - logprobs[mask.bool()]).abs().max().item()
