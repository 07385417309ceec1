"""DTensor, which FSDP2 and PyTorch's tensor parallelism use."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from shardiff.format.schema import Placement


def local_part(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor, once any collective that writes it has finished."""
    local: Tensor = getattr(tensor, "_local_tensor", tensor)
    if hasattr(local, "trigger_wait"):
        local = local.trigger_wait()
    return local


def local_box(tensor: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shape of this rank's part, and where it begins in the whole."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    return compute_local_shape_and_global_offset(
        tensor.shape, tensor.device_mesh, tensor.placements
    )


def placement_of(tensor: Tensor) -> Placement | None:
    """None for a plain tensor, and for a part that is not one block of the whole."""
    kinds = {type(placement).__name__ for placement in getattr(tensor, "placements", ())}
    if not kinds or not kinds <= {"Shard", "Replicate"} or not local_part(tensor).numel():
        return None
    return {"whole": list(tensor.shape), "offset": list(local_box(tensor)[1])}


def own_part(gradient: Tensor, parameter: Tensor) -> tuple[slice, ...]:
    """A DTensor's gradient may be replicated along an axis on which the DTensor is sharded."""
    placements = getattr(gradient, "placements", ())
    if placements == getattr(parameter, "placements", placements):
        return ()
    (sizes, firsts), (_, bases) = local_box(parameter), local_box(gradient)
    is_summed = any(
        own.is_partial() and not other.is_replicate()
        for own, other in zip(placements, parameter.placements, strict=False)  # type: ignore[attr-defined]
    )
    cuts = zip(sizes, firsts, bases, strict=True)
    return () if is_summed else tuple(slice(f - b, f - b + size) for size, f, b in cuts)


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
