"""256 sums that stand for a tensor. Two tensors are about as far apart as their sketches are.

Element i goes into sum i mod 256, with a sign that looks random. So errors that share a sign or a
row do not add up to more than their norm.
"""

from __future__ import annotations

from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from shardiff.record.attention_math import HIDING_BIAS
from shardiff.tensors import as_real

SUMS = 256
RUN = SUMS * 2039  # elements, after which the signs begin again, or their opposites do


@lru_cache
def signs_on(device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    drawn = torch.randint(2, (RUN,), generator=generator, device="cpu")
    return (drawn * 2 - 1).to(device, torch.float64)


def sketch_of(tensor: Tensor, may_be_masked: bool) -> Tensor:
    """Its last number counts NaN and infinity. They are otherwise taken as zero, as masks are."""
    flat, signs = as_real(tensor.detach()).reshape(-1), signs_on(tensor.device)
    sketch = torch.zeros(SUMS + 1, dtype=torch.float64, device=tensor.device)
    for number, first in enumerate(range(0, len(flat), RUN)):
        run = flat[first : first + RUN].double()
        run = run.masked_fill(run <= HIDING_BIAS, 0) if may_be_masked else run
        signed = F.pad(run.nan_to_num(0, 0, 0) * signs[: len(run)], (0, -len(run) % SUMS))
        sketch[:SUMS] += signed.view(-1, SUMS).sum(0) * signs[number % RUN]
        sketch[SUMS] += (~run.isfinite()).sum()
    return sketch
