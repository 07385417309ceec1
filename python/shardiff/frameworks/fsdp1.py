"""FullyShardedDataParallel joins a module's parameters into one, and gives each rank a run."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from shardiff.holding import Holding
from shardiff.names import WRAPPER_ATTRIBUTES, Names, dotted


def is_flat_parameter(tensor: Tensor) -> bool:
    return hasattr(tensor, "_shard_param_infos")


def flat_holdings(path: str, flat: Any, names: Names) -> list[Holding]:
    holdings = {}
    for fqn, info, shard in zip(
        flat._fqns, flat._param_infos, flat._shard_param_infos, strict=True
    ):
        name = dotted(path, ".".join(p for p in fqn.split(".") if p not in WRAPPER_ATTRIBUTES))
        first, count = (shard.offset_in_shard, shard.numel_in_shard) if shard.in_shard else (0, 0)
        holding = Holding([name], name.rpartition(".")[0], flat, slice(first, first + count))
        holdings[id(info.module), info.param_name] = holding
    paths = {id(module): name for name, module in names.modules}
    for tied in flat._shared_param_infos:
        name = dotted(paths[id(tied.module)], tied.param_name)
        holdings[id(tied.prim_module), tied.prim_param_name].names.append(name)
    return list(holdings.values())
