"""Checks recorded logprobs as a trainer would meet them: by one plain forward pass over each row."""

from collections.abc import Sequence
from typing import Any

import torch

from client_sdk.records import Trajectory
from gateway_service.local_engine.loading import load_image_processor, load_model
from gateway_service.local_engine.pictures import image_inputs


def largest_logprob_gap(model: str, rows: Sequence[Trajectory]) -> float:
    """Over every trained token, in float32, at the temperature of its turn. Penalties are not applied."""
    trained = [row for row in rows if any(row.response_mask)]
    if not trained:
        raise ValueError("There is no trained token to compare.")
    network = load_model(model)
    processor = load_image_processor(model) if any(row.images for row in trained) else None
    return float(torch.cat([_gaps(network, processor, row) for row in trained]).max())


@torch.inference_mode()
def _gaps(network: Any, processor: Any, row: Trajectory) -> torch.Tensor:
    temperatures = torch.ones(len(row.response_ids))
    for turn in row.turns:
        # Greedy sampling reports logprobs at temperature 1.
        temperatures[turn.start : turn.end] = turn.sampling.temperature or 1.0
    ids = torch.tensor(row.prompt_ids + row.response_ids)
    trained = torch.tensor(row.response_mask).nonzero()[:, 0]
    positions = trained + len(row.prompt_ids)
    inputs = {"input_ids": ids[None], "logits_to_keep": positions - 1}
    if row.images:
        inputs |= image_inputs(processor, [image.data for image in row.images])
        inputs["mm_token_type_ids"] = (ids[None] == network.config.image_token_id).int()
    output = network(**{name: value.to(network.device) for name, value in inputs.items()}, use_cache=False)
    logprobs = (output.logits[0].cpu() / temperatures[trained, None]).log_softmax(-1)
    recomputed: torch.Tensor = logprobs.gather(1, ids[positions, None])[:, 0]
    return (recomputed - torch.tensor(row.response_logprobs)[trained]).abs()
