"""Where this rank keeps each parameter, its gradient, and the copy that the optimizer changes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from shardiff.names import WRAPPER_ATTRIBUTES, Names, dotted


@dataclass
class Holding:
    """A parameter or buffer, or the run of a flat parameter that stands for one."""

    names: list[str]  # more than one if it is tied
    module: str
    tensor: Tensor
    run: slice | None = None

    def cut(self, local: Tensor) -> Tensor:
        return local if self.run is None else local.reshape(-1)[self.run]

    @property
    def gradient(self) -> Tensor | None:
        # Megatron's DDP adds gradients up in a buffer of its own.
        gradient: Tensor | None = getattr(self.tensor, "main_grad", None)
        if gradient is None and self.tensor.is_leaf:
            return self.tensor.grad
        return gradient


def flat_holdings(path: str, flat: Any, names: Names) -> list[Holding]:
    """FSDP1 joins a module's parameters into one, and gives each rank a run of that."""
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


def own_part(gradient: Tensor, parameter: Tensor) -> tuple[slice, ...]:
    """A DTensor's gradient may be replicated along an axis on which the DTensor is sharded."""
    placements = getattr(gradient, "placements", ())
    if placements == getattr(parameter, "placements", placements):
        return ()
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    (sizes, firsts), (_, bases) = (
        compute_local_shape_and_global_offset(t.shape, t.device_mesh, t.placements)  # type: ignore[attr-defined]
        for t in (parameter, gradient)
    )
    is_summed = any(
        own.is_partial() and not other.is_replicate()
        for own, other in zip(placements, parameter.placements, strict=False)  # type: ignore[attr-defined]
    )
    cuts = zip(sizes, firsts, bases, strict=True)
    return () if is_summed else tuple(slice(f - b, f - b + size) for size, f, b in cuts)


def holdings_of(names: Names, buffers: bool = False) -> list[Holding]:
    """Asks the modules each time, since FSDP and offloading put other tensors in their place."""
    found: dict[int, Holding] = {}
    flat: list[Holding] = []
    for path, module in names.modules:
        for name, tensor in (module._buffers if buffers else module._parameters).items():
            if tensor is None or nn.parameter.is_lazy(tensor):
                continue
            if hasattr(tensor, "_shard_param_infos"):
                flat += flat_holdings(path, tensor, names)
            else:
                found.setdefault(id(tensor), Holding([], path, tensor)).names.append(
                    dotted(path, name)
                )
    return [
        holding
        for holding in (*found.values(), *flat)
        if any(names.wants(name.rpartition(".")[0]) for name in holding.names)
    ]


def partial_sum_of(tensor: Tensor) -> tuple[list[int], float]:
    """The ranks over which a DTensor is still to be summed, and the factor on that sum."""
    placements = getattr(tensor, "placements", ())
    if not any(placement.is_partial() for placement in placements):
        return [], 1
    mesh = tensor.device_mesh  # type: ignore[attr-defined]
    index, factor = [], 1.0
    for axis, (placement, position) in enumerate(
        zip(placements, mesh.get_coordinate(), strict=True)
    ):
        index.append(slice(None) if placement.is_partial() else position)
        if placement.is_partial() and placement.reduce_op == "avg":
            factor /= mesh.size(axis)
    ranks: Tensor = mesh.mesh[tuple(index)]
    return torch.flatten(ranks).tolist(), factor
