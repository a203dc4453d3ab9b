"""The routed experts and sampling masks that the scripted engine reports, and a model's folder to match."""

import json
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Mixture:
    layers: int = 3
    per_token: int = 2
    experts: int = 64

    def route(self, ids, start=0):
        """For `ids[start:-1]`. They differ from token to token, from place to place and between layers."""
        tokens = np.array(ids[start:-1], np.int64)
        firsts = (np.arange(start, start + len(tokens)) * 7919 + tokens * 31) % 99991
        offsets = 13 * np.arange(self.layers)[:, None] + np.arange(self.per_token)
        return (firsts.astype("<i4")[:, None, None] + offsets.astype("<i4")) % self.experts

    def folder(self, folder, like="qwen3"):
        """Fills `folder` with the tokenizer and template of `like`, and a config that names these experts."""
        # verl's environment runs the scripted engine, and lacks the libraries that this needs.
        from tools.support.models import model_folder

        for file in model_folder(like).iterdir():
            if file.name != "config.json":
                (folder / file.name).symlink_to(file)
        config = {
            "num_hidden_layers": self.layers,
            "num_experts_per_tok": self.per_token,
            "num_experts": self.experts,
        }
        (folder / "config.json").write_text(json.dumps(config))
        return folder


def mask_of(position, token):
    """One to four ids, `token` among them."""
    return [*(other for other in range(position % 4) if other != token), token]


def logprob_in_mask(logprob):
    return logprob / 2
