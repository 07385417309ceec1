"""The fp64 twin of each floating-point storage, and the checksums that notice unseen writes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from shardiff.observer import Sources
from shardiff.tensors import is_float

BLOCK = 1 << 20  # bytes under one checksum, so that a small view of a large buffer is cheap
MARKER = 0x05
NOTHING: Sources = frozenset()


@dataclass
class Transfer:
    """A collective that is still writing some bytes of a storage, and of its twin."""

    first: int
    end: int
    wait: Callable[[], None]
    awaits_copy: bool = False


@dataclass
class Memory:
    """What is known of one storage."""

    size: int
    sources: Sources = NOTHING
    dtype: torch.dtype | None = None  # that the twin stands for
    twin: Tensor | None = None  # flat; None while the real values are exact
    checksums: dict[int, int] = field(default_factory=dict)
    transfers: list[Transfer] = field(default_factory=list)
    is_blank: bool = False  # allocated, and not yet written by any operator
    is_marked: bool = False  # recorded, and not written since


def byte_range(tensor: Tensor) -> tuple[int, int]:
    size, first = tensor.element_size(), int(tensor.storage_offset())
    if tensor.is_contiguous():
        return first * size, (first + tensor.numel()) * size
    last = first + sum(
        (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return first * size, (last + 1) * size


def covers_storage(tensor: Tensor) -> bool:
    return tensor.nbytes == tensor.untyped_storage().nbytes() and byte_range(tensor)[0] == 0


def storage_as(tensor: Tensor, dtype: torch.dtype, first: int, end: int) -> Tensor:
    flat = torch.empty(0, dtype=dtype, device=tensor.device)
    size = dtype.itemsize
    return flat.set_(tensor.untyped_storage(), first // size, ((end - first) // size,), (1,))


@lru_cache
def checksum_weights(device: torch.device) -> Tensor:
    """Odd, so that no change of one word is lost, and unequal, so that exchanges show."""
    generator = torch.Generator().manual_seed(0)
    return (torch.randint(1 << 62, (BLOCK // 8,), generator=generator) * 2 + 1).to(device)


def checksum(tensor: Tensor, block: int, size: int) -> int:
    first, end = block * BLOCK, min((block + 1) * BLOCK, size)
    rest = (end - first) % 8
    words = storage_as(tensor, torch.int64, first, end - rest)
    weights = checksum_weights(tensor.device)[: len(words)]
    # Integer products wrap around. A GPU has no dot product for them.
    total = int(words.dot(weights) if words.is_cpu else (words * weights).sum())
    tail = storage_as(tensor, torch.uint8, end - rest, end).tolist() if rest else []
    return hash((total, *tail)) if tail else total


class Twins:
    """All of these take plain tensors, and must be called with the dispatch mode off."""

    def __init__(self, lose: Callable[[str, torch.dtype], Sources]) -> None:
        self.lose = lose
        self.memories: WeakKeyDictionary[Any, Memory] = WeakKeyDictionary()

    def find(self, tensor: Tensor) -> Memory | None:
        storage = tensor.untyped_storage()
        memory = self.memories.get(storage)
        if memory is not None and memory.size != storage.nbytes():  # resize_() keeps what fits
            memory.size = storage.nbytes()
            memory.checksums.clear()
            if memory.twin is not None and memory.dtype is not None:
                kept, memory.twin = (
                    memory.twin,
                    storage_as(tensor, memory.dtype, 0, memory.size).double(),
                )
                memory.twin[: len(kept)] = kept[: len(memory.twin)]
        return memory

    def add(self, tensor: Tensor, sources: Sources = NOTHING) -> Memory:
        storage = tensor.untyped_storage()
        memory = self.memories[storage] = Memory(storage.nbytes(), sources)
        return memory

    def add_blank(self, tensor: Tensor) -> None:
        """Recycled memory may already hold what a raw kernel is about to write. A marker in its
        first bytes, a tiny number in any dtype, makes that write show."""
        memory = self.add(tensor)
        if is_float(tensor) and memory.size > 0:
            storage_as(tensor, torch.uint8, 0, min(memory.size, 8)).fill_(MARKER)
            self.note_written(tensor, memory)
        memory.is_blank = True

    def quiet_blocks(self, tensor: Tensor, memory: Memory) -> list[int]:
        """Waits for the twins of collectives on the tensor. Returns its blocks that none writes."""
        if tensor.numel() == 0:
            return []
        first, end = byte_range(tensor)
        blocks = list(range(first // BLOCK, (end - 1) // BLOCK + 1))
        for transfer in list(memory.transfers):
            if transfer.first < end and first < transfer.end:
                transfer.wait()
                memory.transfers = [t for t in memory.transfers if t is not transfer]
            else:
                busy = range(transfer.first // BLOCK, (transfer.end - 1) // BLOCK + 1)
                blocks = [block for block in blocks if block not in busy]
        return blocks

    def verify(
        self, tensor: Tensor, memory: Memory, writer: str, overwritten: bool = False
    ) -> None:
        """Takes the twin from the real values wherever those changed without an operator."""
        blocks = self.quiet_blocks(tensor, memory)
        if overwritten and (memory.is_blank or covers_storage(tensor)):
            return
        changed = []
        for block in blocks:
            now = checksum(tensor, block, memory.size)
            if memory.checksums.setdefault(block, now) != now:
                memory.checksums[block] = now
                changed.append(block)
        if not changed:
            return
        memory.is_blank = memory.is_marked = False
        memory.sources |= self.lose(writer, tensor.dtype)
        if memory.twin is not None and memory.dtype is not None:
            for block in changed:
                first, end = block * BLOCK, min((block + 1) * BLOCK, memory.size)
                self.retake(tensor, memory, first, end)

    def retake(self, tensor: Tensor, memory: Memory, first: int, end: int) -> None:
        if memory.twin is not None and memory.dtype is not None:
            size = memory.dtype.itemsize
            real = storage_as(tensor, memory.dtype, first - first % size, end)
            memory.twin[first // size :][: len(real)] = real

    def note_written(self, tensor: Tensor, memory: Memory) -> None:
        memory.is_blank = memory.is_marked = False
        for block in self.quiet_blocks(tensor, memory):
            memory.checksums[block] = checksum(tensor, block, memory.size)

    def note_transfer(self, tensor: Tensor, wait: Callable[[], None], awaits_copy: bool) -> None:
        memory = self.find(tensor) or self.add(tensor)
        first, end = byte_range(tensor)
        memory.is_blank = memory.is_marked = False
        memory.transfers.append(Transfer(first, end, wait, awaits_copy))
        for block in range(first // BLOCK, (end - 1) // BLOCK + 1):
            memory.checksums.pop(block, None)

    def view(self, tensor: Tensor, memory: Memory, create: bool = False) -> Tensor | None:
        """The tensor's part of the twin. With `create`, an exact storage gets a twin first."""
        dtype = tensor.dtype.to_real()
        if memory.twin is not None and memory.dtype != dtype:
            memory.sources |= self.lose("one storage that holds several dtypes", dtype)
            memory.twin = None
        if memory.twin is None:
            if not create:
                return None
            whole = storage_as(tensor, dtype, 0, memory.size)
            with torch.inference_mode(False):
                memory.dtype, memory.twin = dtype, whole.to(torch.float64, copy=True)
        flat = memory.twin
        if tensor.is_complex():
            flat = torch.view_as_complex(flat[: len(flat) // 2 * 2].view(-1, 2))
        view = flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        view = view.conj() if tensor.is_conj() else view
        return torch._neg_view(view) if tensor.is_neg() else view

    def adopt(self, tensor: Tensor, memory: Memory, wide: Tensor, is_fresh: bool) -> None:
        """Makes `wide` the twin of a new tensor. If nothing else holds it, it is not copied."""
        fits = wide.dtype == torch.float64 and wide.stride() == tensor.stride()
        if is_fresh and fits and covers_storage(tensor) and covers_storage(wide):
            memory.dtype, memory.twin = tensor.dtype, wide.as_strided((wide.numel(),), (1,))
            return
        view = self.view(tensor, memory, create=True)
        assert view is not None
        # An expanded result has one element for many.
        once = tuple(slice(None) if step else slice(1) for step in view.stride())
        view[once] = wide[once]
