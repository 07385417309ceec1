"""DeepSpeed's ZeRO.

Every stage hands the optimizer flat partitions, in which flat_buffers.py finds the parameters.
Stage 3 also empties each parameter between its uses, and keeps this rank's part in `ds_tensor`.
"""

from __future__ import annotations

from typing import Any

import torch.distributed as dist
from torch import Tensor

from shardiff.frameworks.local_shard import LocalShard


def zero3_shard(path: str, parameter: Any) -> LocalShard | None:
    part: Tensor | None = getattr(parameter, "ds_tensor", None)
    if part is None:
        return None
    size: int = part.ds_numel  # type: ignore[attr-defined]
    if part.numel() != size:  # it lies on a disk
        return LocalShard([], path, part.to("meta"), placeholder=parameter)
    first = size * dist.get_rank(parameter.ds_process_group)
    count = max(0, min(size, parameter.ds_numel - first))  # the last ranks have padding
    return LocalShard([], path, part, slice(0, count), parameter)


def is_cpu_adam(optimizer: object) -> bool:
    return hasattr(optimizer, "ds_opt_adam")


def factor_in_kernel(optimizer: object, options: dict[str, Any]) -> float:
    """What the CPU Adam multiplies each gradient by as it reads it, to unscale and to clip."""
    return float(options.get("grad_scale", 1)) if is_cpu_adam(optimizer) else 1
