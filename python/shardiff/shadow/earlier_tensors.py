"""The tensors that exist before the shadow run begins.

They are taken as exact. But a raw kernel may write one before any operator has read it, as a fused
optimizer does to its master weights, and only an earlier checksum can show that.
"""

from __future__ import annotations

import gc
from contextlib import ExitStack
from itertools import compress
from typing import Any

from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shardiff.compat import is_placeholder, unobserved
from shardiff.frameworks.dtensor import local_part
from shardiff.shadow.twins import Twins
from shardiff.tensors import has_values, is_float


def has_own_memory(tensor: Tensor) -> bool:
    """On the host, a storage that cannot be resized is borrowed, and may be a huge mmap-ed file."""
    if not has_values(tensor) or is_placeholder(tensor):
        return False
    storage = tensor.untyped_storage()
    is_aligned = storage.data_ptr() % 8 == 0  # checksums read it as int64
    return is_aligned and (not tensor.is_cpu or storage.resizable())


def with_subclasses(kind: type) -> set[type]:
    return {kind}.union(*map(with_subclasses, type.__subclasses__(kind)))


def live_tensors() -> list[Tensor]:
    """Those that Python knows of, and whose own memory can be read."""
    # isinstance() would wake lazy modules and proxies.
    objects, is_tensor = gc.get_objects(), with_subclasses(Tensor).__contains__
    return list(filter(has_own_memory, compress(objects, map(is_tensor, map(type, objects)))))


def watch_earlier_tensors(twins: Twins, cleanup: ExitStack) -> None:
    def before_step(optimizer: Any, _args: Any, _kwargs: Any) -> None:
        """Its parameters may be mmap-ed, or hidden by gc.freeze()."""
        with unobserved(), twins.readback.batch():
            for group in optimizer.param_groups:
                for local in map(local_part, group["params"]):
                    if has_values(local) and is_float(local):
                        twins.take_baseline(local)

    with unobserved(), twins.readback.batch():
        for tensor in filter(is_float, live_tensors()):
            twins.take_baseline(tensor)
    cleanup.callback(register_optimizer_step_pre_hook(before_step).remove)
