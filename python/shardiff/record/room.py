"""Whether a capture can fit, before it has taken the time to find out."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path

from torch import nn

from shardiff.frameworks.dtensor import local_part
from shardiff.record.obstacles import Obstacle

GRADIENT_BYTES = 8  # for each element that is trained


def free_host_bytes() -> int:
    """This rank's share, in a container too."""
    found = re.findall(r"(?:MemAvailable|SwapFree):\s*(\d+)", Path("/proc/meminfo").read_text())
    free = 1024 * sum(map(int, found))
    with suppress(OSError, ValueError):
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return free // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def trained_elements(module: nn.Module) -> int:
    return sum(local_part(p).numel() for p in module.parameters() if p.requires_grad)


def lack_of_room(model: nn.Module, twins_per_weight: int) -> Obstacle | None:
    """Twins that are not in use are on the host, wherever the model is. This counts only those of
    the weights, their gradients and their optimizer's state, so it never refuses what would fit."""
    each, free = GRADIENT_BYTES * twins_per_weight, free_host_bytes()
    needed = each * trained_elements(model)
    if needed <= free:
        return None
    stacks = [
        m for m in model.modules() if isinstance(m, (nn.ModuleList, nn.ModuleDict)) and len(m)
    ]
    stack = max(stacks, key=trained_elements, default=None)
    in_stack = 0 if stack is None else each * trained_elements(stack)
    # Half of the room is left for activations.
    blocks = (free // 2 - needed + in_stack) * len(stack) // in_stack if stack and in_stack else 0
    return Obstacle(
        f"needs at least {needed / 1e9:.3g} GB on the host for its twins, and has {free / 1e9:.3g}",
        f"Give verify or record --layers {blocks}, or build the model with so many."
        if blocks > 0
        else "Use a smaller vocabulary with --layers 1, or do without twins: --no-shadow.",
    )
