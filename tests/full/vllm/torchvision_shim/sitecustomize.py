"""Each of vLLM's processes runs this first. Beside a CPU torch, torchvision needs these to be imported."""

import torch

for name in ("nms", "qnms"):
    torch.library.define(f"torchvision::{name}", "(Tensor boxes, Tensor scores, float limit) -> Tensor")
