"""Where this rank keeps each parameter, its gradient, and the copy that the optimizer changes."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from shardiff.frameworks.deepspeed import zero3_holding
from shardiff.frameworks.fsdp1 import flat_holdings, is_flat_parameter
from shardiff.frameworks.megatron import main_gradient
from shardiff.holding import Holding
from shardiff.names import Names, dotted


def gradient_of(holding: Holding) -> Tensor | None:
    gradient = main_gradient(holding.tensor)
    return holding.tensor.grad if gradient is None and holding.tensor.is_leaf else gradient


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
            if is_flat_parameter(tensor):
                flat += flat_holdings(path, tensor, names)
                continue
            if id(tensor) not in found:
                found[id(tensor)] = zero3_holding(path, tensor) or Holding([], path, tensor)
            found[id(tensor)].names.append(dotted(path, name))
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
