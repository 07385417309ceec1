"""The tensors that exist before the shadow run begins.

They are taken as exact. But a raw kernel may write one before any operator has read it, as a fused
optimizer does to its master weights, and only an earlier checksum can show that.
"""

from __future__ import annotations

import gc
from contextlib import ExitStack
from typing import Any

from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shardiff.shadow.twins import Twins
from shardiff.tensors import has_values, is_float, local_part, unobserved


def live_tensors() -> list[Tensor]:
    """Those that Python knows of. On the host, one that cannot be resized may be a huge file."""
    objects = gc.get_objects()
    # isinstance() would wake lazy modules and proxies.
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, Tensor)}
    return [
        tensor
        for tensor in (each for each in objects if type(each) in kinds)
        if has_values(tensor) and (not tensor.is_cpu or tensor.untyped_storage().resizable())
    ]


def watch_earlier_tensors(twins: Twins, cleanup: ExitStack) -> None:
    def before_step(optimizer: Any, _args: Any, _kwargs: Any) -> None:
        """Its parameters may be mapped, or hidden by gc.freeze()."""
        with unobserved(), twins.readback.batch():
            for group in optimizer.param_groups:
                for local in map(local_part, group["params"]):
                    if has_values(local) and is_float(local):
                        twins.take_baseline(local)

    with unobserved(), twins.readback.batch():
        for tensor in filter(is_float, live_tensors()):
            twins.take_baseline(tensor)
    cleanup.callback(register_optimizer_step_pre_hook(before_step).remove)
