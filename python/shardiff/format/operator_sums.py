"""Four sums that stand for an operator's result, whatever part of it a rank holds.

They are the sum, the sum of squares, and the two parts of a Fourier coefficient. That multiplies
the element at (..., j, i) by exp(2 pi sqrt(-1) (i a + j b + ...) / PERIOD), with a and b from
FREQUENCIES. It changes when elements move, and a shard's offset only turns it by a known angle.
"""

from __future__ import annotations

import math
import re
from functools import lru_cache

import torch
from torch import Tensor

from shardiff.format.summaries import run_length

PERIOD = 65521
FREQUENCIES = (25027, 27139, 17557, 9277, 14653, 21911)  # from the last dimension on, in a cycle
LONGEST_SIDE = 1 << 18  # the weights of a flat buffer would take more room than it does
# PyTorch cannot widen these, such as bits8, uint4 and float4_e2m1fn_x2.
PACKED = re.compile(r"torch\.(bits.*|u?int[1-7]|float4.*)")
HIDDEN = -5e3  # masks add -1e4 or less, which would drown every other element


@lru_cache(maxsize=64)
def weights_for(shape: tuple[int, ...], last: int, device: torch.device) -> Tensor:
    """Rows of 1, cosine and sine. The last of these dimensions has FREQUENCIES[last]."""
    turns = torch.zeros((), dtype=torch.int64, device=device)
    for number, extent in enumerate(reversed(shape)):
        steps = torch.arange(extent, device=device).view(extent, *[1] * number)
        turns = turns + steps * FREQUENCIES[(last + number) % len(FREQUENCIES)]
    angles = (turns % PERIOD).reshape(-1).double() * (2 * math.pi / PERIOD)
    return torch.stack([torch.ones_like(angles), angles.cos(), angles.sin()], 1)


def start_sums(values: Tensor, may_be_masked: bool) -> tuple[Tensor, Tensor]:
    """The products with both sets of weights, and the squares. They stay on the device."""
    shape, device = tuple(values.shape) or (1,), values.device
    matrix = values.reshape(-1, shape[-1])
    has_weights = max(matrix.shape) <= LONGEST_SIDE
    matrix = matrix if has_weights else matrix.reshape(-1, 1)

    def of_run(first: int) -> tuple[Tensor, Tensor]:
        run = matrix[first : first + step].double() if step < len(matrix) else matrix.double()
        run = torch.threshold(run, HIDDEN, 0) if may_be_masked else run
        flat = run.reshape(-1)
        if not has_weights:
            products = run.new_full((3, 3), math.nan)
            products[0, 0] = flat.sum()
            return products, flat.dot(flat)
        rows = weights_for(shape[:-1], 1, device)
        rows = rows[first : first + step] if step < len(matrix) else rows
        return rows.T.mm(run.mm(weights_for(shape[-1:], 0, device))), flat.dot(flat)

    step = max(1, run_length(values) // matrix.shape[1])
    parts = list(map(of_run, range(0, len(matrix), step)))
    if len(parts) == 1:
        return parts[0]
    return torch.stack([p for p, _ in parts]).sum(0), torch.stack([s for _, s in parts]).sum()


def finish_sums(started: list[tuple[Tensor, Tensor]]) -> Tensor:
    """A row for each. They must be on one device."""
    p, squares = (torch.stack(each) for each in zip(*started, strict=True))
    return torch.stack([p[:, 0, 0], squares, p[:, 1, 1] - p[:, 2, 2], p[:, 1, 2] + p[:, 2, 1]], 1)
