"""Sums that stand for a tensor, whatever part of it a rank holds.

Twins are too large to store. Each of these sums adds up over shards, so the binary can compare a
whole with its pieces. docs/capture-format.md lists them, and capture/graph.hpp reads them.
"""

from __future__ import annotations

from functools import lru_cache

import torch
from torch import Tensor

from shardiff.tensors import as_real

COLUMN_CLASSES = 11  # primes, so that exchanged heads or shards fall into other classes
POSITION_CLASSES = 251
KEY_CLASSES = 256
TOTALS = 7
LARGEST_KEPT_WHOLE = 8192  # biases and gains, whose equal first values give no keys
SHORTEST_LINE = 8  # a convolution's last dimensions are shorter
RUN = POSITION_CLASSES * 512  # elements that are summed at once, to stay in the cache
BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int32}


def run_length(tensor: Tensor) -> int:
    """On a device, launching kernels costs more than missing the cache."""
    return RUN if tensor.is_cpu else RUN * 128


def finite_pair(real: Tensor, twin: Tensor | None) -> tuple[Tensor, Tensor | None, Tensor]:
    """The rows of the twin, or of the real values if they are exact; their errors; their totals.

    NaN and infinity are counted, and then taken as zero.
    """
    totals = torch.zeros(len(real), TOTALS, dtype=torch.float64, device=real.device)
    values = real.double() if twin is None else twin
    error = None if twin is None else real.to(torch.float64, copy=True).sub_(twin)
    norms = torch.linalg.vector_norm(values if error is None else error, dim=1)
    if not real.is_cpu or not norms.sum().isfinite():  # to ask a device is to wait for it
        exact = values.isfinite()
        totals[:, 4] = (~exact).sum(1)
        values = values.where(exact, 0)
        if error is None:
            norms = torch.linalg.vector_norm(values, dim=1)
        else:
            totals[:, 5] = (exact & ~error.isfinite()).sum(1)
            error = error.nan_to_num_(0, 0, 0)
            norms = torch.linalg.vector_norm(error, dim=1)
    if error is None:
        totals[:, 1] = norms.square()
    else:
        totals[:, 1] = torch.linalg.vector_norm(values, dim=1).square()
        totals[:, 2] = norms.square()
        totals[:, 3] = torch.linalg.vecdot(error, values)
    totals[:, 0] = values.abs().sum(1)
    totals[:, 6] = real.contiguous().view(BITS[real.element_size()]).sum(1)
    return values, error, totals


@lru_cache(maxsize=16)
def column_weights(width: int, device: torch.device) -> Tensor:
    columns = torch.arange(width, device=device)
    classes = columns[:, None] % COLUMN_CLASSES == torch.arange(COLUMN_CLASSES, device=device)
    scattered = ((columns + 1).square() % 65521 * 40503 % 65536).double() / 32768 - 1
    return torch.cat([classes.double(), scattered[:, None]], 1)


def line_sums(real: Tensor, twin: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """For an activation as a matrix: the sums of each row, of its errors, and of each column."""
    real = as_real(real)
    width = real.shape[-1] if real.dim() else 1
    real = real.reshape(-1, width)
    twin = None if twin is None else as_real(twin).reshape(-1, width)
    weights = column_weights(width, real.device)
    rows, columns = [], torch.zeros(width, dtype=torch.float64, device=real.device)
    errors = torch.zeros(len(real), weights.shape[1], dtype=torch.float32, device=real.device)
    step = max(1, run_length(real) // width)
    for first in range(0, len(real), step):
        run = slice(first, first + step)
        values, error, totals = finite_pair(real[run], None if twin is None else twin[run])
        rows.append(torch.cat([values @ weights, totals], 1))
        columns += values.sum(0)
        if error is not None:
            errors[run] = error @ weights
    return torch.cat(rows).cpu(), errors.cpu(), columns.cpu()


def margins_of(values: Tensor) -> Tensor | None:
    """For each dimension in turn, the sums over all others. None if that saves little room."""
    shape = values.shape
    if values.is_complex() or not values.numel() or not shape:
        return None
    if sum(shape) > max(LARGEST_KEPT_WHOLE, values.numel() // 8):
        return None
    first = torch.zeros(len(values), dtype=torch.float64, device=values.device)
    rest = first.new_zeros(shape[1:])
    step = max(1, run_length(values) // rest.numel())
    for start in range(0, len(values), step):
        run = values[start : start + step].double()
        first[start : start + step] = run.reshape(len(run), -1).sum(1)
        rest += run.sum(0)
    others = (rest.movedim(dim, 0).reshape(size, -1).sum(1) for dim, size in enumerate(rest.shape))
    return torch.cat([first, *others]).nan_to_num(0, 0, 0).cpu()


def line_hashes(start: Tensor) -> tuple[list[int], Tensor] | None:
    """Of a weight as a stack of matrices: their shape, and a hash of each row and each column.

    A hash ignores the order of a line's values and any zeros. It is the same for a weight in bf16
    and for a wider copy, or one in fp16.
    """
    if start.dim() < 2 or not start.is_floating_point() or not start.numel():
        return None
    is_stack = min(start.shape[-2:]) >= SHORTEST_LINE
    stack = start.reshape(-1, *start.shape[-2:]) if is_stack else start.reshape(1, len(start), -1)
    if min(stack.shape[1:]) < 2:
        return None
    rows, columns = [], torch.zeros_like(stack[:, 0], dtype=torch.int64)
    for run in torch.split(stack, max(1, run_length(start) // stack[:, 0].numel()), 1):
        bits = run.bfloat16().half().view(torch.int16).int()
        hashes = (bits * 40503 + 27139).mul_(bits).bitwise_xor_(bits << 13)
        rows.append(hashes.sum(2))
        columns += hashes.sum(1)
    return list(stack.shape), torch.cat([torch.cat(rows, 1).flatten(), columns.flatten()]).cpu()


def keys_of(start: Tensor) -> Tensor:
    """One byte for each element of a parameter, which goes with it into any layout.

    It is the low byte of the first value in bf16, so a master weight and its copy have the same.
    """
    return as_real(start).reshape(-1).bfloat16().view(torch.int16).to(torch.uint8)


def sums_by_key(keys: Tensor, values: Tensor) -> Tensor:
    # bincount is several times faster, but on a GPU it raises in deterministic mode.
    if values.is_cpu:
        return torch.bincount(keys, values, KEY_CLASSES)
    return values.new_zeros(KEY_CLASSES).index_add_(0, keys.int(), values)


def keyed_sums(real: Tensor, twin: Tensor | None, keys: Tensor) -> Tensor:
    """For a parameter, its gradient or its update: sums by key, sums by position, and totals."""
    real = as_real(real).reshape(1, -1)
    twin = None if twin is None else as_real(twin).reshape(1, -1)
    sums = torch.zeros(
        KEY_CLASSES + POSITION_CLASSES + TOTALS, dtype=torch.float64, device=real.device
    )
    by_key, by_position, all_totals = torch.split(sums, [KEY_CLASSES, POSITION_CLASSES, TOTALS])
    step = run_length(real)
    for first in range(0, real.numel(), step):
        run = slice(first, first + step)
        row, _, totals = finite_pair(real[:, run], None if twin is None else twin[:, run])
        values = row[0].contiguous()
        rest = len(values) % POSITION_CLASSES
        by_key += sums_by_key(keys[run].to(values.device), values)
        by_position += values[: len(values) - rest].view(-1, POSITION_CLASSES).sum(0)
        by_position[:rest] += values[len(values) - rest :]
        all_totals += totals[0]
    return sums.cpu()
