"""Two runs can be compared only if they choose alike, so the twins choose."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from shardiff.compat import in_backward
from shardiff.record.rules import Jump
from shardiff.shadow.operators import Use
from shardiff.shadow.wide_forms import WIDE_FORMS
from shardiff.tensors import has_values, is_float

CHOICE_DTYPES = (torch.bool, torch.int64, torch.int32)
NEAR_KINK = 32  # times the usual error


def choices_of(use: Use, wide: list[Any]) -> list[tuple[Tensor, Tensor]]:
    """The indices, masks and integers among the results, each with its twin's."""
    name = use.operator.name
    if name in WIDE_FORMS:
        return []
    pairs = [
        (own, exact)
        for own, exact in zip(use.results, wide, strict=False)
        if isinstance(own, Tensor) and isinstance(exact, Tensor) and own.dtype == exact.dtype
        if own.dtype in CHOICE_DTYPES or (name == "aten::_to_copy" and not is_float(own))
        if has_values(own)
    ]
    return pairs if pairs and any(is_float(t) and has_values(t) for t in use.inputs) else []


def deviations(use: Use, wide: list[Any]) -> Tensor | None:
    """Counts of the elements that chose otherwise than their twins, or fell on the other side of
    a step or a kink. They stay on the device. None for an operator that can do neither."""
    jump, named = use.operator.rule.jump, use.named
    if jump is Jump.STEP:
        result = use.results[0]
        counts = [(result.double() != wide[0]).sum()] if result.is_floating_point() else []
    elif jump is Jump.KINK:
        edges = [named[key] for key in ("threshold", "min_val", "max_val") if key in named] or [0]
        real, exact = named["self"], use.wide_named["self"]
        counts = [((real > edge) != (exact > edge)).sum() for edge in edges]
        # Last, those that other rounding might take across. ReLU's result shows one side of them.
        reach = NEAR_KINK * (real - exact).square().mean().sqrt()
        counts.append(sum(((exact - e).abs() < reach).logical_and(exact != e).sum() for e in edges))
    else:
        counts = [
            # nonzero() may give another shape.
            (own != exact).sum() if own.shape == exact.shape else own.new_ones((), dtype=torch.long)
            for own, exact in choices_of(use, wide)
        ]
    return torch.stack([count.to(counts[0].device) for count in counts]) if counts else None


def has_rounded_integers(real: Tensor, twin: Tensor) -> bool:
    """Whether ids, positions or counts went through a dtype that cannot hold them."""
    values = real.double()
    is_off = (values - twin).abs().nan_to_num(0, 0, 0) >= 1
    if not is_off.any() or not twin.equal(twin.round()):
        return False
    # Two exact counts may differ too, if they count real values and twins.
    return any(
        values.to(dtype).double().equal(values)
        and bool((twin[is_off].abs() * torch.finfo(dtype).eps > 2).all())
        for dtype in (torch.bfloat16, torch.float16, torch.float32)
    )


def flips(use: Use, wide: list[Any]) -> list[dict[str, Any]]:
    """The rows in which the real values chose other indices than their twins, in any order."""
    if use.operator.name != "aten::topk" or use.named.get("dim", -1) not in (-1, wide[1].dim() - 1):
        return []
    real, exact = (t.reshape(-1, t.shape[-1]).tolist() for t in (use.results[1], wide[1]))
    return [
        {"row": row, "real": sorted({*a} - {*b}), "twin": sorted({*b} - {*a})}
        for row, (a, b) in enumerate(zip(real, exact, strict=True))
        if {*a} != {*b}
    ]


def follow_twin(use: Use, wide: list[Any]) -> None:
    """Gives the real results their twins' choices."""
    # A derivative guards a division so, and the real run needs that where its own divisor is zero.
    is_guard = use.operator.name == "aten::eq" and in_backward()
    for own, exact in choices_of(use, wide):
        if is_guard:
            exact |= own & (use.named["self"] == 0)
        if own.shape != exact.shape:
            own.resize_(exact.shape)
        own.copy_(exact)
    if use.operator.name in ("aten::topk", "aten::sort"):
        values, indices = use.results
        values.copy_(use.named["self"].gather(use.named.get("dim", -1), indices))
