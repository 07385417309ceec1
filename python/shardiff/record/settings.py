"""The settings of PyTorch and of each module, for the report."""

from __future__ import annotations

import math
import os
from typing import Any

import torch
from torch import nn

from shardiff.compat import buffers_in


def torch_settings() -> dict[str, str]:
    """The settings that change bits."""
    matmul = torch.backends.cuda.matmul
    settings: dict[str, Any] = {
        "torch": torch.__version__,
        "threads": torch.get_num_threads(),
        "cpu_capability": torch.backends.cpu.get_cpu_capability(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
    }
    # Asking for allow_tf32 raises once the newer fp32_precision has been set.
    precision = "fp32_precision" if hasattr(matmul, "fp32_precision") else "allow_tf32"
    reductions = [f"allow_{dtype}_reduced_precision_reduction" for dtype in ("fp16", "bf16")]
    for name in (precision, *reductions, "allow_fp16_accumulation"):
        settings[name] = getattr(matmul, name, None)
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        settings |= {"device": torch.cuda.get_device_name(), "cuda": torch.version.cuda}
    for name in ("CUBLAS_WORKSPACE_CONFIG", "NVIDIA_TF32_OVERRIDE", "NCCL_ALGO", "NCCL_PROTO"):
        settings[name] = os.environ.get(name)
    return {name: str(value) for name, value in settings.items() if value is not None}


def module_settings(module: nn.Module) -> dict[str, float]:
    """Such as eps. Integers and flags are left out: most of them differ with the layout."""
    settings = {
        name: value
        for name, value in vars(module).items()
        if (type(value) is float and math.isfinite(value))
        or (type(value) is int and "window" in name)
    }
    if "running_mean" in buffers_in(module):
        settings["training"] = float(module.training)
    return settings
