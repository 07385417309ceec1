"""Gradient clipping: clip_grad_norm_ against a norm that ranks put together."""

from random import Random

import torch
from kernels import Case, ring
from layers import DTYPES, VALUES, Tensors

FAULTS = {"replicas counted": "double-count", "norm not reduced": "missing-reduction"}


def clipped(gradients: Tensors, norm: torch.Tensor, max_norm: float) -> Tensors:
    factor = (max_norm / (norm + 1e-6)).clamp(max=1)
    tensors = {"total_norm": norm}
    for name, gradient in gradients.items():
        tensors |= {
            f"grad.{name}": gradient,
            f"clipped.{name}": (gradient * factor).to(gradient.dtype),
        }
    return tensors


def clip_case(dice: Random, fault: str = "") -> Case:
    dtype, data, ranks = dice.choice(DTYPES), dice.choice([*VALUES]), dice.choice([2, 3, 4, 8])
    scale, max_norm = dice.choice([1e-3, 0.1, 1]), dice.choice([0.01, 1.0])
    gradients = {
        f"{kind}{i}": (scale * VALUES[data](ranks * dice.randint(1, 20), dice.randint(1, 90))).to(
            dtype
        )
        for i in range(dice.randint(1, 4))
        for kind in ("shard", "replica")
    }
    parameters = [torch.nn.Parameter(torch.zeros_like(g)) for g in gradients.values()]
    for parameter, gradient in zip(parameters, gradients.values(), strict=True):
        parameter.grad = gradient.clone()
    full = {"total_norm": torch.nn.utils.clip_grad_norm_(parameters, max_norm)}
    for parameter, (name, gradient) in zip(parameters, gradients.items(), strict=True):
        assert parameter.grad is not None
        full |= {f"grad.{name}": gradient, f"clipped.{name}": parameter.grad}

    held = [
        {n: g.chunk(ranks)[rank] if "shard" in n else g for n, g in gradients.items()}
        for rank in range(ranks)
    ]
    squares = [
        ring(
            [g.float().square().sum() for n, g in own.items() if "shard" in n or rank == 0 or fault]
        )
        for rank, own in enumerate(held)
    ]
    totals = squares if fault == "norm not reduced" else [ring(squares)] * ranks
    return Case(
        "clip",
        full,
        [clipped(own, total.sqrt(), max_norm) for own, total in zip(held, totals, strict=True)],
        f"clip {dtype}, {data} x{scale}, on {ranks}",
        ["--max-norm", str(max_norm)],
    )
