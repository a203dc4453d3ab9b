"""A tiny model with random weights, and the trainer's view of what it sampled."""

from functools import cache

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM

from tests.engines.support import CONTEXT_LENGTH, real_model
from tests.full.slime.trainers import TEMPERATURE

TOLERANCE = 1e-3
FIELDS = ("tokens", "loss_masks", "rollout_log_probs", "rewards", "sample_indices", "adapter_slots")


def make_model(folder, seed):
    """It has SmolLM2's tokenizer. The template begins with its kwarg `note`."""
    tokenizer = AutoTokenizer.from_pretrained(real_model())
    tokenizer.chat_template = "{{ note or '' }}" + tokenizer.chat_template
    torch.manual_seed(seed)
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=CONTEXT_LENGTH,
        eos_token_id=tokenizer.eos_token_id,
        # Ten times the usual, so that other weights show in the logprobs.
        initializer_range=0.2,
    )
    LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def rows_of(shares):
    """The rows that the ranks were given, in the order of the batch."""
    rows = {
        place: {name: share[name][position] for name in FIELDS if name in share}
        for share in shares
        for position, place in enumerate(share["partition"])
    }
    return [rows[place] for place in range(len(rows))]


def assert_sampled_from(model, rows, *, and_not):
    trained = [row for row in rows if sum(row["loss_masks"])]
    gap = max(_gap(model, row) for row in trained)
    gap_to_other = min(_gap(and_not, row) for row in trained)
    print(
        f"{len(trained)} rows: at most {gap:.1e} from the model, at least {gap_to_other:.1e} from the other"
    )
    assert gap < TOLERANCE
    assert gap_to_other > 10 * TOLERANCE


@torch.inference_mode()
def _gap(model, row):
    ids, mask = torch.as_tensor(row["tokens"]).long(), torch.as_tensor(row["loss_masks"]).bool()
    logits = _network(model)(ids[None, :-1], logits_to_keep=len(mask)).logits[0]
    logprobs = (logits / TEMPERATURE).log_softmax(-1).gather(1, ids[-len(mask) :, None])[:, 0]
    return float((logprobs - torch.as_tensor(row["rollout_log_probs"]))[mask].abs().max())


@cache
def _network(model):
    return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
