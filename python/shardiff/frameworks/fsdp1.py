"""FullyShardedDataParallel joins a module's parameters into one, and gives each rank a run."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from shardiff.frameworks.local_shard import LocalShard
from shardiff.record.names import WRAPPER_ATTRIBUTES, Names, dotted


def is_flat_parameter(tensor: Tensor) -> bool:
    return hasattr(tensor, "_shard_param_infos")


def flat_shards(path: str, flat: Any, names: Names) -> list[LocalShard]:
    shards = {}
    for fqn, info, part in zip(flat._fqns, flat._param_infos, flat._shard_param_infos, strict=True):
        name = dotted(path, ".".join(p for p in fqn.split(".") if p not in WRAPPER_ATTRIBUTES))
        first, count = (part.offset_in_shard, part.numel_in_shard) if part.in_shard else (0, 0)
        shard = LocalShard([name], name.rpartition(".")[0], flat, slice(first, first + count))
        shards[id(info.module), info.param_name] = shard
    paths = {id(module): name for name, module in names.modules}
    for tied in flat._shared_param_infos:
        name = dotted(paths[id(tied.module)], tied.param_name)
        shards[id(tied.prim_module), tied.prim_param_name].names.append(name)
    return list(shards.values())
