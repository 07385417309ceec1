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


def has_weights(shape: tuple[int, ...]) -> bool:
    return max(math.prod(shape[:-1]), shape[-1]) <= LONGEST_SIDE


@lru_cache(maxsize=64)
def weights_for(shape: tuple[int, ...], last: int, device: torch.device) -> Tensor:
    """Rows of 1, cosine and sine. The last of these dimensions has FREQUENCIES[last]."""
    turns = torch.zeros((), dtype=torch.int64, device=device)
    for number, extent in enumerate(reversed(shape)):
        steps = torch.arange(extent, device=device).view(extent, *[1] * number)
        turns = turns + steps * FREQUENCIES[(last + number) % len(FREQUENCIES)]
    angles = (turns % PERIOD).reshape(-1).double() * (2 * math.pi / PERIOD)
    return torch.stack([torch.ones_like(angles), angles.cos(), angles.sin()], 1)


def sums_of_rows(rows: Tensor, shape: tuple[int, ...], first: int, may_be_masked: bool) -> Tensor:
    """`rows` is [tensors, rows, columns] in fp64. They begin at row `first` of that shape."""
    rows = torch.threshold(rows, HIDDEN, 0) if may_be_masked else rows
    flat = rows.flatten(1)
    squares = flat[0].dot(flat[0])[None] if len(flat) == 1 else flat.square().sum(1)
    if not has_weights(shape):
        unknown = torch.full_like(squares, math.nan)
        return torch.stack([rows.sum((1, 2)), squares, unknown, unknown], 1)
    left = weights_for(shape[:-1], 1, rows.device)[first : first + rows.shape[1]]
    p = left.T.expand(len(rows), -1, -1).bmm(rows) @ weights_for(shape[-1:], 0, rows.device)
    return torch.stack([p[:, 0, 0], squares, p[:, 1, 1] - p[:, 2, 2], p[:, 1, 2] + p[:, 2, 1]], 1)


def sums_of_large(values: Tensor, may_be_masked: bool) -> Tensor:
    """A row of four. It is widened one run at a time."""
    shape = tuple(values.shape)
    matrix = values.reshape(1, -1, shape[-1] if has_weights(shape) else 1)
    step = max(1, run_length(values) // matrix.shape[2])
    parts = [
        sums_of_rows(run.double(), shape, number * step, may_be_masked)
        for number, run in enumerate(torch.split(matrix, step, 1))
    ]
    return torch.cat(parts).sum(0, keepdim=True)


def sums_of_small(alike: list[Tensor], may_be_masked: bool) -> Tensor:
    """A row of four for each of some fp64 tensors of one shape."""
    shape = tuple(alike[0].shape) or (1,)
    rows = torch.stack(alike).reshape(len(alike), -1, shape[-1])
    return sums_of_rows(rows, shape, 0, may_be_masked)
