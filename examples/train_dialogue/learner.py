"""One policy-gradient step on `to_arrays`, and the new weights' way to the engine."""

import shutil
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import AutoTokenizer

from client_sdk import Batch
from client_sdk.export import WeightKeeper, to_arrays
from examples.train_dialogue.audit import Token
from examples.train_grpo.policy import load_policy

LEARNING_RATE = 3e-5
MAX_RATIO = 2.0


class Update(NamedTuple):
    trained: set[Token]
    gap: float
    """The largest between a token's logprob now and when it was sampled."""


class Learner:
    def __init__(self, model: str, keeper: WeightKeeper, folder: Path) -> None:
        self.policy = load_policy(model)
        self.tokenizer = AutoTokenizer.from_pretrained(self.policy.name_or_path)
        self.weights = [weight for weight in self.policy.parameters() if weight.requires_grad]
        self.optimizer = torch.optim.AdamW(self.weights, LEARNING_RATE, weight_decay=0, fused=True)
        self.keeper = keeper
        self.folder = folder

    def learn(self, batch: Batch) -> Update:
        arrays = to_arrays(batch, pad_token_id=self.tokenizer.eos_token_id)
        # A row with no advantage has no gradient, and the CPU is better spent.
        useful = arrays["token_advantages"].any(axis=1)
        if not useful.any():
            return Update(set(), 0.0)
        ids, attention, mask, recorded, advantages = (
            torch.from_numpy(arrays[key][useful])
            for key in ("input_ids", "attention_mask", "loss_mask", "logprobs", "token_advantages")
        )
        rows, places = mask.nonzero(as_tuple=True)
        hidden = self.policy.model(input_ids=ids, attention_mask=attention, use_cache=False).last_hidden_state
        logits = self.policy.lm_head(hidden[rows, places - 1])
        logprobs = -torch.nn.functional.cross_entropy(logits, ids[rows, places], reduction="none")
        # A group may come from older weights, so each token counts by how much likelier it is now than then.
        log_ratio = logprobs.detach() - recorded[rows, places]
        ratio = log_ratio.exp().clamp(max=MAX_RATIO)
        loss = -(ratio * advantages[rows, places] * logprobs).mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.weights, 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        trained = {tuple(ids[row, : place + 1].tolist()) for row, place in zip(rows, places, strict=True)}
        return Update(trained, log_ratio.abs().max().item())

    def publish(self, step: int) -> None:
        """Each version has its own folder, since the engine may still read the last one's files."""
        folder = self.folder / str(step)
        self.policy.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)
        self.keeper.push(folder, step)
        shutil.rmtree(self.folder / str(step - 1), ignore_errors=True)
