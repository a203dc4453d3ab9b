"""How a mixture of experts routes a token, and the form in which that is stored."""

from typing import Any

from client_sdk.blobs import Blobs, ExpertsShape, ExpertType, StoredExperts, blob_digest

NESTED_KEYS = ("thinker_config", "text_config", "llm_config")
COUNT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
PER_TOKEN_KEYS = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_k")
# Redis's allocator rounds a value up by as much as a quarter. This size and a header fill 64 KiB.
BLOB_BYTES = 2**16 - 128


class Routing(ExpertsShape, frozen=True):
    experts: int
    """How many a layer chooses from."""

    @property
    def token_bytes(self) -> int:
        return self.layers * self.per_token * int(self.dtype[-1])

    def stored(self, packed: bytes) -> tuple[StoredExperts, Blobs]:
        blobs = [packed[at : at + BLOB_BYTES] for at in range(0, len(packed), BLOB_BYTES)]
        digests = tuple(map(blob_digest, blobs))
        stored = StoredExperts(self.dtype, self.layers, self.per_token, digests)
        return stored, dict(zip(digests, blobs, strict=True))


def routing_in(config: dict[str, Any]) -> Routing | None:
    """From a model's `config.json`. None for a dense model."""
    for key in NESTED_KEYS:
        config = config | (config.get(key) or {})
    layers, per_token = _number(config, "num_hidden_layers"), _number(config, *PER_TOKEN_KEYS)
    if not (layers and per_token and (experts := _number(config, *COUNT_KEYS))):
        return None
    # LongCat's router also picks among experts that do nothing.
    experts += _number(config, "zero_expert_num")
    return Routing(_narrowest_type(experts), layers, per_token, experts)


def _number(config: dict[str, Any], *keys: str) -> int:
    """Some models give a list, with a value for each layer or for each kind of input."""
    for value in map(config.get, keys):
        values = value if isinstance(value, list) else [value]
        if numbers := [one for one in values if isinstance(one, int) and one > 0]:
            return max(numbers)
    return 0


def _narrowest_type(experts: int) -> ExpertType:
    if experts <= 2**8:
        return "u1"
    return "<u2" if experts <= 2**16 else "<i4"
