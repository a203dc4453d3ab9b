"""Starts SGLang, unchanged, where its compiled GPU libraries are missing. Runs in .venv-sglang.

SGLang's worker processes import this file again, and need the same stand-ins.
"""

import runpy
import sys
from dataclasses import replace
from functools import wraps
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

import torch


class MissingKernels(ModuleType):
    """Every kernel can be imported, and none can be called."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)

        def missing(*_, **__):
            raise NotImplementedError(f"The kernel {name} does not exist on this CPU.")

        return missing


def without_pinning(make_tensor):
    @wraps(make_tensor)
    def make(*arguments, **options):
        return make_tensor(*arguments, **options | {"pin_memory": False})

    return make


for name in ("sgl_kernel", "sgl_kernel.kvcacheio"):
    kernels = sys.modules[name] = MissingKernels(name)
    kernels.__spec__ = ModuleSpec(name, loader=None)

# Beside a CPU torch, torchvision fails to import unless these operators have been declared.
torch.library.define("torchvision::nms", "(Tensor boxes, Tensor scores, float limit) -> Tensor")
torch.library.define("torchvision::qnms", "(Tensor boxes, Tensor scores, float limit) -> Tensor")

# Qwen's vision models import Qwen3.5, which looks these up. None of them is called.
FUSED = "sigmoid_mul qk_gemma_rmsnorm qk_gemma_rmsnorm_with_gate qkvzba_split_reshape_cat_contiguous"
for name in FUSED.split():
    torch.library.define(f"sgl_kernel::fused_{name}_cpu", "(Tensor input) -> Tensor")

# Only a GPU's driver can pin memory.
torch.tensor = without_pinning(torch.tensor)
torch.zeros = without_pinning(torch.zeros)
torch.Tensor.pin_memory = torch.Tensor.contiguous

if "--enable-return-routed-experts" in sys.argv:
    # Their buffer is made known to a GPU's driver, whose answer 0 means success.
    torch.cuda.cudart = lambda: SimpleNamespace(cudaHostRegister=lambda *_: 0)


def break_server_info_as_verl_does():
    """verl 0.9.1 stores SGLang's port settings, which are no mapping, in place of the scheduler's info."""
    from sglang.srt.entrypoints import http_server

    set_state = http_server.set_global_state
    http_server.set_global_state = lambda state: set_state(replace(state, scheduler_info=object()))


if __name__ == "__main__":
    if "--as-verl" in sys.argv:
        sys.argv.remove("--as-verl")
        break_server_info_as_verl_does()
    runpy.run_module("sglang.launch_server", run_name="__main__")
