"""Where this rank keeps each parameter, its gradient, and the copy that the optimizer changes."""

from __future__ import annotations

from torch import Tensor, nn

from shardiff.compat import buffers_in, parameters_in
from shardiff.frameworks.deepspeed import zero3_shard
from shardiff.frameworks.fsdp1 import flat_shards, is_flat_parameter
from shardiff.frameworks.local_shard import LocalShard
from shardiff.frameworks.megatron import main_gradient
from shardiff.record.names import Names, dotted


def gradient_of(shard: LocalShard) -> Tensor | None:
    gradient = main_gradient(shard.tensor)
    return shard.tensor.grad if gradient is None and shard.tensor.is_leaf else gradient


def local_shards(names: Names, buffers: bool = False) -> list[LocalShard]:
    """Asks the modules each time, since FSDP and offloading put other tensors in their place."""
    found: dict[int, LocalShard] = {}
    flat: list[LocalShard] = []
    for path, module in names.modules:
        for name, tensor in (buffers_in(module) if buffers else parameters_in(module)).items():
            if tensor is None or nn.parameter.is_lazy(tensor):
                continue
            if is_flat_parameter(tensor):
                flat += flat_shards(path, tensor, names)
                continue
            if id(tensor) not in found:
                found[id(tensor)] = zero3_shard(path, tensor) or LocalShard([], path, tensor)
            found[id(tensor)].names.append(dotted(path, name))
    return [
        shard
        for shard in (*found.values(), *flat)
        if any(names.wants(name.rpartition(".")[0]) for name in shard.names)
    ]
