"""Qwen's vision models: an image's features stand in for its placeholders, and positions have three axes."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch

from gateway_service.local_engine.pictures import Picture

Span = tuple[Sequence[Picture], int, int]
"""A sequence's pictures, and where the tokens that a pass computes start and end."""


class VisionPass:
    """It calls the language model itself. The whole network would take every placeholder id for an image's,
    even one that was sampled, and cannot take part of an image."""

    def __init__(self, network: Any) -> None:
        self._network = network
        self._unfinished: WeakKeyDictionary[Picture, torch.Tensor] = WeakKeyDictionary()

    def logits(self, keys: list[int], spans: Sequence[Span], wanted: torch.Tensor, **options: Any) -> Any:
        network, device = self._network, self._network.device
        ids = torch.tensor([[max(key, -1) for key in keys]], device=device)
        is_image = ids < 0
        embeddings = network.get_input_embeddings()(ids.clamp(min=0))
        if features := [part for span in spans for part in self._features(*span)]:
            embeddings[is_image], *deeper = torch.cat(features, 1)
            if deeper:
                options |= {"visual_pos_masks": is_image, "deepstack_visual_embeds": deeper}
        positions = torch.tensor([place for span in spans for place in _positions(*span)], device=device)
        output = network.model.language_model(
            inputs_embeds=embeddings, position_ids=positions.T[:, None], use_cache=False, **options
        )
        return network.lm_head(output.last_hidden_state[:, wanted])

    def _features(self, pictures: Sequence[Picture], start: int, end: int) -> list[torch.Tensor]:
        parts = []
        for picture in pictures:
            if offsets := picture.offsets(start, end):
                whole = self._unfinished.pop(picture, None)
                if whole is None:
                    whole = self._encode(picture)
                if end < picture.end:
                    self._unfinished[picture] = whole
                parts.append(whole[:, offsets.start : offsets.stop])
        return parts

    def _encode(self, picture: Picture) -> torch.Tensor:
        """[layer, token, width]: the embeddings, then what Qwen3-VL adds after each of its first layers."""
        inputs = picture.inputs().to(self._network.device)
        output = self._network.model.get_image_features(**inputs, return_dict=True)
        layers = [output.pooler_output, *output.get("deepstack_features", ())]
        return torch.stack([torch.cat(layer) for layer in layers])


def _positions(pictures: Sequence[Picture], start: int, end: int) -> list[tuple[int, int, int]]:
    """Time, row and column. Text counts on all three, and an image takes up as many as its longer side."""
    positions: list[tuple[int, int, int]] = []
    text_start, saved = start, 0
    for picture in pictures:
        positions += [(at, at, at) for at in range(text_start - saved, min(picture.start, end) - saved)]
        corner = picture.start - saved
        cells = (divmod(offset, picture.columns) for offset in picture.offsets(start, end))
        positions += [(corner, corner + row, corner + column) for row, column in cells]
        text_start = max(start, picture.end)
        saved += picture.end - picture.start - max(picture.rows, picture.columns)
    return positions + [(at, at, at) for at in range(text_start - saved, end - saved)]
