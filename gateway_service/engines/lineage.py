"""Tells a worker's new weights from another model's. Engines report only names, so this goes by names."""

from posixpath import dirname

from msgspec import Struct
from msgspec.structs import replace

from client_sdk.labels import FIRST_LABEL
from gateway_service.engines.failures import Unfit
from gateway_service.engines.link import Link
from gateway_service.engines.profile import ask, listed_models


class Weights(Struct, frozen=True):
    """As SGLang's /model_info tells of them."""

    model_path: str | None = None
    tokenizer_path: str | None = None
    """An update leaves this as it was at the start."""
    weight_version: str | None = None
    architectures: list[str] | None = None
    alias: str | None = None
    """vLLM's --served-model-name, by which its user says what the model is."""


async def read_weights(link: Link) -> Weights:
    if weights := await ask(link, "/model_info", Weights):
        return weights
    for model in await listed_models(link):
        # vLLM has this route wherever its weights can be updated.
        labelled = await ask(link, "/weight_info", Weights) or Weights()
        return replace(labelled, model_path=model.root, alias=model.id if model.id != model.root else None)
    return Weights()


class Lineage:
    """The weights that one worker has held, all of one base model."""

    def __init__(self) -> None:
        self._first: Weights | None = None
        self._latest = Weights()
        self._paths: set[str | None] = set()
        self._checkpoint_folders: set[str] = set()
        self._refused: Weights | None = None
        self._was_away = False

    def lost_sight(self) -> None:
        self._was_away, self._refused = True, None

    def admit(self, weights: Weights) -> None:
        first = self._first = self._first or weights
        if not self._is_same_model(first, weights):
            self._refused = weights
            raise Unfit(
                "now has another model than it had. If that is a checkpoint of the same one, start the "
                "engine from its earlier path and push the checkpoint, or restart the gateway"
            )
        if self._paths and weights.model_path and weights.model_path not in self._paths:
            self._checkpoint_folders.add(dirname(weights.model_path.rstrip("/")))
        self._paths.add(weights.model_path)
        self._latest, self._was_away, self._refused = weights, False, None

    def _is_same_model(self, first: Weights, now: Weights) -> bool:
        if first.architectures and now.architectures and first.architectures != now.architectures:
            return False
        if now.model_path is None or first.model_path in (None, now.model_path):
            return True
        if now.model_path in self._paths or (now.alias and now.alias == first.alias):
            return True
        # A push of weights does not make a refused model the right one.
        return self._refused is None and self._is_checkpoint(first, now, now.model_path.rstrip("/"))

    def _is_checkpoint(self, first: Weights, now: Weights, path: str) -> bool:
        has_same_origin = now.tokenizer_path == self._latest.tokenizer_path
        if has_same_origin and now.tokenizer_path is not None and not self._was_away:
            return True
        if dirname(path) in self._checkpoint_folders:
            return True
        # Any model can be started with a label, so it counts only if it ties these weights to the run.
        label = now.weight_version
        if label is None or label in (FIRST_LABEL, first.weight_version):
            return False
        return has_same_origin or label == self._latest.weight_version or path.endswith(label)
