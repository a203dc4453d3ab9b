"""Starts SGLang, unchanged, where its compiled GPU libraries are missing. Runs in .venv-sglang.

SGLang's worker processes import this file again, and need the same stand-ins.
"""

import runpy
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

import torch


class MissingKernels(ModuleType):
    """Every kernel can be imported, and none can be called."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)

        def missing(*_, **__):
            raise NotImplementedError(f"The kernel {name} does not exist on this CPU.")

        return missing


kernels = sys.modules["sgl_kernel"] = MissingKernels("sgl_kernel")
kernels.__spec__ = ModuleSpec("sgl_kernel", loader=None)

# Beside a CPU torch, torchvision fails to import unless these operators have been declared.
torch.library.define("torchvision::nms", "(Tensor boxes, Tensor scores, float limit) -> Tensor")
torch.library.define("torchvision::qnms", "(Tensor boxes, Tensor scores, float limit) -> Tensor")

if __name__ == "__main__":
    runpy.run_module("sglang.launch_server", run_name="__main__")
