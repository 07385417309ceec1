"""Two runs can be compared only if they choose alike, so the twins choose."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from shardiff.tensors import has_values, is_float

CHOOSING = {"aten::topk", "aten::sort", "aten::argmax", "aten::argmin"}
CHOICE_DTYPES = (torch.bool, torch.int64, torch.int32)

# The real run keeps its own answer at a step or a kink. It can then be far from its twin.
STEPS = {"aten::floor", "aten::ceil", "aten::round", "aten::trunc", "aten::sign", "aten::sgn"}
STEPS |= {f"{name}_" for name in STEPS}
KINKS = {"aten::threshold_backward", "aten::hardtanh_backward", "aten::leaky_relu_backward"}


def differ(name: str, real: list[Any], wide: list[Any]) -> list[tuple[Tensor, Tensor]]:
    """The indices, masks and integers among the results that are not as their twins are."""
    return [
        (own, exact)
        for own, exact in zip(real, wide, strict=False)
        if isinstance(own, Tensor) and isinstance(exact, Tensor) and own.dtype == exact.dtype
        if own.dtype in CHOICE_DTYPES or (name == "aten::_to_copy" and not is_float(own))
        if has_values(own) and not torch.equal(own, exact)
    ]


def follow_twin(name: str, named: dict[str, Any], real: list[Any], wide: list[Any]) -> int:
    """Gives the real results their twins' choices. Returns how many changed."""
    changed = 0
    for own, exact in differ(name, real, wide):
        if own.shape == exact.shape:
            changed += int((own != exact).sum())
        else:  # as from nonzero()
            changed += 1
            own.resize_(exact.shape)
        own.copy_(exact)
    if changed and name in ("aten::topk", "aten::sort"):
        real[0].copy_(named["self"].gather(named.get("dim", -1), real[1]))
    return changed


def other_sides(
    name: str, named: dict[str, Any], wide_named: dict[str, Any], result: Any, wide: Any
) -> int:
    """How many elements fell on the other side of a step or a kink than their twins."""
    if name in STEPS:
        return int((result.double() != wide).sum()) if result.is_floating_point() else 0
    edges = [named[key] for key in ("threshold", "min_val", "max_val") if key in named] or [0]
    real, exact = named["self"], wide_named["self"]
    return sum(int(((real > edge) != (exact > edge)).sum()) for edge in edges)
