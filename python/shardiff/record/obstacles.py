"""What keeps a step from being captured whole, each with what to do about it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NoReturn
from unittest.mock import patch

import torch
from torch import nn

# The host's allocator, cuBLAS and cuDNN raise a plain RuntimeError.
OUT_OF_MEMORY_WORDS = ("out of memory", "can't allocate memory", "_ALLOC_FAILED", "bad_alloc")


@dataclass(frozen=True)
class Obstacle:
    what: str  # ends a sentence that begins with "rank 0" or "the capture"
    remedy: str

    def __str__(self) -> str:
        return f"the capture {self.what}. {self.remedy}"


CUDA_GRAPH = Obstacle(
    "met a CUDA graph, whose replays run no operator that could be followed",
    "Switch CUDA graphs off for this run.",
)
DATA_PARALLEL = Obstacle(
    "met nn.DataParallel, which splits the batch over several devices in threads",
    "Set CUDA_VISIBLE_DEVICES=0 for a run in one process. Hugging Face's Trainer otherwise takes "
    "every GPU, and multiplies the batch by their number.",
)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, (torch.OutOfMemoryError, MemoryError)) or (
        isinstance(error, RuntimeError) and any(word in str(error) for word in OUT_OF_MEMORY_WORDS)
    )


def out_of_memory(where: str) -> Obstacle:
    return Obstacle(
        f"ran out of memory {where}",
        "Twins take several times the memory of a plain step. Build the model with fewer layers, "
        "as --layers 2 does, or shorten the batch, on both sides alike.",
    )


def stopped_by(signal_name: str) -> Obstacle:
    return Obstacle(f"was cut short by {signal_name}", "Capture again, and let it finish.")


def uses_several_devices(module: nn.Module) -> bool:
    return isinstance(module, nn.DataParallel) and len(module.device_ids) > 1


def watch_for_obstacles(refuse: Callable[[Obstacle], NoReturn], cleanup: ExitStack) -> None:
    original = nn.DataParallel.forward

    def forward(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if uses_several_devices(module):
            refuse(DATA_PARALLEL)
        return original(module, *args, **kwargs)

    def use_graph(*_args: Any, **_kwargs: Any) -> NoReturn:
        refuse(CUDA_GRAPH)

    cleanup.enter_context(patch.object(nn.DataParallel, "forward", forward))
    for name in ("capture_begin", "replay"):
        cleanup.enter_context(patch.object(torch.cuda.CUDAGraph, name, use_graph))
