"""Makes a checkout of slime or miles importable, with no Ray and no GPU libraries."""

import os
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from unittest.mock import MagicMock

import pytest

COMMITS = {"slime": "624b824", "miles": "31f1ca9"}
SGLANG_VERSION = os.environ.get("SGLANG_VERSION", "0.5.15.post1")
"""By default, the one that slime pins."""
MISSING = (
    "sglang",
    "sglang_router",
    "megatron",
    "pybase64",
    "setproctitle",
    "ray",
    "wandb",
    "pylatexenc",
    "polars",
)


class StandIns(MetaPathFinder, Loader):
    """SGLang and its router run in their own environment. The trainers import them only to start them."""

    def find_spec(self, name, *_):
        return ModuleSpec(name, self, is_package=True) if name.partition(".")[0] in MISSING else None

    def create_module(self, spec):
        return MagicMock(__path__=[], __spec__=spec, __name__=spec.name, __version__="0.3.2")

    def exec_module(self, module):
        pass


STAND_INS = StandIns()


def needs(trainer):
    """A mark that skips a test unless the trainer's checkout is named."""
    reason = f"Set {_variable(trainer)} to a checkout of {trainer} at {COMMITS[trainer]}. It is not on PyPI."
    return pytest.mark.skipif(not os.environ.get(_variable(trainer)), reason=reason)


def use(trainer):
    folder = Path(os.environ[_variable(trainer)]).absolute()
    if not (folder / trainer / "rollout").is_dir():
        pytest.fail(f"{_variable(trainer)} is {folder}, which is not a checkout of {trainer}.")
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    if STAND_INS not in sys.meta_path:
        # First, or it takes the stand-ins for libraries that are installed.
        from transformers import AutoProcessor  # noqa: F401

        sys.meta_path.insert(0, STAND_INS)
        import ray

        # Actors become plain objects, and stored values stay as they are.
        ray.remote = lambda actor=None, **_: actor or (lambda actor: actor)
        ray.put = ray.get = lambda value: value


def _variable(trainer):
    return f"{trainer.upper()}_CHECKOUT"
