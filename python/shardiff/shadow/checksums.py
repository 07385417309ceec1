"""Checksums of a storage's blocks, by which a write is noticed that no operator made."""

from __future__ import annotations

from functools import lru_cache

import torch
from torch import Tensor

BLOCK = 1 << 20  # bytes under one checksum, so that a small view of a large buffer is cheap
WORDS = BLOCK // 8
BLOCKS_AT_ONCE = 64  # on a device, where the products need memory of their own


def storage_as(tensor: Tensor, dtype: torch.dtype, first: int, end: int) -> Tensor:
    flat = torch.empty(0, dtype=dtype, device=tensor.device)
    size = dtype.itemsize
    return flat.set_(tensor.untyped_storage(), first // size, ((end - first) // size,), (1,))


def blocks_between(first: int, end: int) -> range:
    return range(first // BLOCK, (end - 1) // BLOCK + 1 if end > first else first // BLOCK)


@lru_cache
def checksum_weights(device: torch.device) -> Tensor:
    """Odd, so that no change of one word is lost, and unequal, so that exchanges show."""
    generator = torch.Generator().manual_seed(0)
    return (torch.randint(1 << 62, (WORDS,), generator=generator) * 2 + 1).to(device)


def weighted_sums(rows: Tensor) -> Tensor:
    """Integer products wrap around. A GPU has no dot product for them."""
    weights = checksum_weights(rows.device)[: rows.shape[1]]
    return rows[0].dot(weights)[None] if rows.is_cpu else (rows * weights).sum(1)


def checksum_without(tensor: Tensor, block: int, size: int, holes: list[tuple[int, int]]) -> Tensor:
    """Of one block, with some ranges of bytes taken as zero."""
    first, end = block * BLOCK, min((block + 1) * BLOCK, size)
    copy = torch.zeros(end - first + (first - end) % 8, dtype=torch.uint8, device=tensor.device)
    copy[: end - first] = storage_as(tensor, torch.uint8, first, end)
    for begin, stop in holes:
        copy[max(begin - first, 0) : max(stop - first, 0)] = 0
    return weighted_sums(copy.view(torch.int64)[None])


def checksums(tensor: Tensor, blocks: range, size: int) -> Tensor:
    """Of a storage of `size` bytes. They stay on its device, so the host does not wait."""
    whole_end = min(blocks.stop, size // BLOCK)
    step = 1 if tensor.is_cpu else BLOCKS_AT_ONCE
    sums = []
    for first in range(blocks.start, whole_end, step):
        words = storage_as(tensor, torch.int64, first * BLOCK, min(first + step, whole_end) * BLOCK)
        sums.append(weighted_sums(words.view(-1, WORDS)))
    if whole_end < blocks.stop:
        total = weighted_sums(storage_as(tensor, torch.int64, whole_end * BLOCK, size)[None])
        if size % 8:
            tail = storage_as(tensor, torch.uint8, size - size % 8, size).long()
            total += weighted_sums(tail[None]) * 3  # other weights than the first words have
        sums.append(total)
    return sums[0] if len(sums) == 1 else torch.cat(sums)
