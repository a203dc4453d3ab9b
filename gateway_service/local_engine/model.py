"""One forward pass for many sequences: their new tokens lie end to end, and only attention parts them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface
from transformers.pytorch_utils import Conv1D

from gateway_service.errors import StartupError
from gateway_service.local_engine.adapter import Adapter, Update, read_adapter
from gateway_service.local_engine.cache import Memory
from gateway_service.local_engine.loading import load_model, sees_images
from gateway_service.local_engine.pictures import Picture
from gateway_service.local_engine.vision import VisionPass

ATTENTION = "rollout_gateway_packed"


class Segment(NamedTuple):
    memory: Memory
    ids: list[int]
    """A prompt's keys, where it has pictures."""
    wanted: int
    """How many of the last positions need logits."""
    adapter: Adapter | None = None
    pictures: Sequence[Picture] = ()

    @property
    def bounds(self) -> tuple[int, int]:
        return len(self.memory.ids), len(self.memory.ids) + len(self.ids)


class Model:
    def __init__(self, name: str) -> None:
        self._network = load_model(name)
        self.placeholder: int | None = None
        """The id that stands for an image, if the model takes any."""
        self._vision: VisionPass | None = None
        if sees_images(self._network.config):
            self.placeholder, self._vision = self._network.config.image_token_id, VisionPass(self._network)
        self._layers = _linear_layers(self._network)
        config = self._network.config.get_text_config()
        self.vocab_size: int = self._network.get_input_embeddings().num_embeddings
        self.context_length: int | None = getattr(config, "max_position_embeddings", None)
        ends = (getattr(config, "eos_token_id", None), self._network.generation_config.eos_token_id)
        self.eos_ids: set[int] = {
            token for end in ends if end is not None for token in (end if isinstance(end, list) else [end])
        }
        kinds = set(getattr(config, "layer_types", None) or ())
        if kinds - {"full_attention", "sliding_attention"} or not self._switch_attention():
            raise StartupError(
                f"The embedded engine cannot run the layers of {name!r}. Use SGLang, with --engine."
            )

    def load_adapter(self, name: str, folder: str) -> Adapter:
        adapter = read_adapter(name, folder, self._network.device)
        self.check_fits(adapter)
        return adapter

    def check_fits(self, adapter: Adapter) -> None:
        for name, (down, up) in adapter.updates.items():
            if name not in self._layers or _widths(self._layers[name]) != (down.shape[0], up.shape[1]):
                raise StartupError(
                    f"The adapter {adapter.name!r} does not fit the model: "
                    f"{name} is not one of its inner linear layers, or has another size."
                )

    @torch.inference_mode()
    def forward(self, segments: Sequence[Segment]) -> Sequence[torch.Tensor]:
        """Adds each segment to its memory, and gives its wanted logits."""
        ids: list[int] = []
        wanted: list[int] = []
        for segment in segments:
            ids += segment.ids
            wanted += range(len(ids) - segment.wanted, len(ids))
        with self._adapted(segments):
            logits = self._logits(segments, ids, torch.tensor(wanted, device=self._network.device).long())
        for segment in segments:
            segment.memory.ids += segment.ids
        parts: Sequence[torch.Tensor] = logits[0].cpu().split([part.wanted for part in segments])
        return parts

    def _logits(self, segments: Sequence[Segment], ids: list[int], wanted: torch.Tensor) -> Any:
        if self._vision:
            spans = [(segment.pictures, *segment.bounds) for segment in segments]
            return self._vision.logits(ids, spans, wanted, segments=segments)
        positions = [position for segment in segments for position in range(*segment.bounds)]
        return self._network(
            input_ids=torch.tensor([ids], device=wanted.device),
            position_ids=torch.tensor([positions], device=wanted.device),
            logits_to_keep=wanted,
            use_cache=False,
            segments=segments,
        ).logits

    @contextmanager
    def _adapted(self, segments: Sequence[Segment]) -> Iterator[None]:
        """For one pass, each adapter acts on the tokens of its own segments."""
        places: defaultdict[Adapter, list[int]] = defaultdict(list)
        total = 0
        for segment in segments:
            if segment.adapter:
                places[segment.adapter] += range(total, total + len(segment.ids))
            total += len(segment.ids)
        with ExitStack() as hooks:
            for adapter, own in places.items():
                rows = torch.tensor(own, device=self._network.device)
                for name, update in adapter.updates.items():
                    hook = partial(_add_update, update, rows, total)
                    hooks.enter_context(self._layers[name].register_forward_hook(hook))
            yield

    @torch.inference_mode()
    def _switch_attention(self) -> bool:
        """Whether the model gives the same logits with our attention, in two steps, as with its own."""
        ids, memory = [1, 2, 3, 4, 5], Memory()
        expected = self._network(torch.tensor([ids], device=self._network.device)).logits[0, -1].cpu()
        if expected.isnan().any():
            raise StartupError("The model's logits hold a NaN: its weights are broken.")
        AttentionInterface.register(ATTENTION, _attend)
        try:
            self._network.set_attn_implementation({"text_config": ATTENTION} if self._vision else ATTENTION)
            self.forward([Segment(memory, ids[:-1], 0)])
            _, logits = self.forward([Segment(Memory(), [6, 7], 1), Segment(memory, ids[-1:], 1)])
        except (AttributeError, TypeError, ValueError, RuntimeError):
            return False
        return torch.allclose(logits[0].log_softmax(-1), expected.log_softmax(-1), atol=1e-3)


def _linear_layers(network: Any) -> dict[str, Any]:
    """All but the output layer, which sees only the positions that need logits, and those that see pixels."""
    head = network.get_output_embeddings()
    return {
        name: layer
        for name, layer in network.named_modules()
        if isinstance(layer, torch.nn.Linear | Conv1D) and layer is not head and ".visual." not in name
    }


def _widths(layer: Any) -> tuple[int, int]:
    if isinstance(layer, Conv1D):
        return layer.nx, layer.nf
    return layer.in_features, layer.out_features


def _add_update(
    update: Update,
    rows: torch.Tensor,
    total: int,
    _: Any,
    inputs: Sequence[torch.Tensor],
    output: torch.Tensor,
) -> None:
    """The shapes fail the pass if the layer does not get one row for each token."""
    own = inputs[0].reshape(total, update.down.shape[0])[rows]
    output.view(total, update.up.shape[1]).index_add_(0, rows, own @ update.down @ update.up)


def _attend(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    segments: Sequence[Segment],
    scaling: float | None = None,
    sliding_window: int | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    if options.get("softcap") or options.get("s_aux") is not None:
        raise NotImplementedError("attention with a soft cap or with sinks")
    lengths = [len(segment.ids) for segment in segments]
    pairs = torch.split(torch.stack((key, value)), lengths, 3)
    parts = zip(segments, torch.split(query, lengths, 2), pairs, strict=True)
    outputs = [
        _attend_one(queries, segment.memory.extend(module.layer_idx, new), scaling, sliding_window)
        for segment, queries, new in parts
    ]
    return torch.cat(outputs, 2).transpose(1, 2), None


def _attend_one(
    query: torch.Tensor, past: torch.Tensor, scale: float | None, window: int | None
) -> torch.Tensor:
    new, total = query.shape[2], past.shape[3]
    if new == 1:
        keys, values = past[:, :, :, -window:] if window else past
        # Heads that share keys go in as positions of one head, so that the keys are read once.
        grouped = query.reshape(1, keys.shape[1], -1, keys.shape[3])
        return scaled_dot_product_attention(grouped, keys, values, scale=scale).reshape(query.shape)
    mask = torch.ones(new, total, dtype=torch.bool, device=query.device).tril(total - new)
    if window:
        mask = mask.triu(total - new - window + 1)
    return scaled_dot_product_attention(query, past[0], past[1], mask, scale=scale, enable_gqa=True)
