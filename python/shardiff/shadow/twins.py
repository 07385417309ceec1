"""The fp64 twin of each floating-point storage, and the checksums that notice unseen writes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from shardiff.compat import negated_view
from shardiff.format.schema import Sources
from shardiff.shadow.checksums import BLOCK, blocks_between, checksum_without, checksums, storage_as
from shardiff.shadow.pages import PagedView, Pages
from shardiff.shadow.parking import Parking
from shardiff.shadow.readback import Readback
from shardiff.tensors import is_float

MARKER = 0x05
UNKNOWN_WRITER = "a kernel that writes through a raw pointer"
NOTHING: Sources = frozenset()


@dataclass
class Transfer:
    """A collective that is still writing some bytes of a storage, and of its twin."""

    first: int
    end: int
    wait: Callable[[], None]
    awaits_copy: bool = False
    has_ended: bool = False


@dataclass
class Memory:
    """What is known of one storage."""

    size: int
    sources: Sources = NOTHING
    dtype: torch.dtype | None = None  # that the twin stands for
    twin: Tensor | None = None  # flat; None while the real values are exact
    # In place of a cache's twin. The second has its real values, as a wide form lays them out.
    pages: tuple[Pages, Pages] | None = None
    may_be_table: bool = False  # it is from before the capture, and no operator has used it yet
    checksums: dict[int, int] = field(default_factory=dict)
    transfers: list[Transfer] = field(default_factory=list)
    step_written: int = -1  # by an operator or a collective
    last_write: int = -1  # that operator's node
    is_blank: bool = False  # allocated, and not yet written by any operator
    # The stack that allocated it or took its address. A raw kernel is called there, or just after.
    raw_writer: int | None = None
    is_marked: bool = False  # recorded, and not written since
    # If only a slice was: its bytes, and the sources that the recorded value stands for there.
    marked_slice: tuple[int, int, Sources] | None = None

    def sources_of(self, tensor: Tensor) -> Sources:
        if self.is_marked and self.marked_slice is not None:
            (first, end, earlier), own = self.marked_slice, byte_range(tensor)
            if first <= own[0] and own[1] <= end:
                return self.sources - earlier
        return self.sources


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


def is_small_part(tensor: Tensor) -> bool:
    return 8 * tensor.nbytes <= tensor.untyped_storage().nbytes()


class Twins:
    """All of these take plain tensors, and must be called with the dispatch mode off."""

    def __init__(self, lose: Callable[..., Sources]) -> None:
        self.lose = lose
        self.memories: WeakKeyDictionary[Any, Memory] = WeakKeyDictionary()
        # Sizes and checksums of the storages that no operator has used yet.
        self.baselines: WeakKeyDictionary[Any, Memory] = WeakKeyDictionary()
        self.readback, self.parking = Readback(), Parking()
        self.raw_writes = 0  # how many have been noticed

    def find(self, tensor: Tensor) -> Memory | None:
        storage = tensor.untyped_storage()
        memory = self.memories.get(storage)
        if memory is not None and memory.size != storage.nbytes():  # resize_() keeps what fits
            memory.size = storage.nbytes()
            memory.checksums.clear()
            memory.pages = None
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

    def take_baseline(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        if storage not in self.memories and storage not in self.baselines:
            baseline = self.baselines[storage] = Memory(storage.nbytes())
            self.ask_checksums(tensor, baseline, 0, baseline.size, baseline.checksums.update)

    def add_earlier(self, tensor: Tensor, sources: Sources = NOTHING) -> Memory:
        """For a storage that no operator made."""
        baseline = self.baselines.pop(tensor.untyped_storage(), None)
        memory = self.add(tensor, sources)
        if baseline is not None and baseline.size == memory.size:
            memory.checksums = baseline.checksums
        return memory

    def add_untwinned(self, tensor: Tensor, stack: int) -> None:
        """Whatever reads it will find its checksums wrong, and so that its twin is lost."""
        memory = self.add(tensor)
        memory.checksums, memory.raw_writer = (
            dict.fromkeys(blocks_between(0, memory.size), 1),
            stack,
        )

    def add_blank(self, tensor: Tensor, stack: int) -> None:
        """Recycled memory may already hold what a raw kernel is about to write. A marker in its
        first bytes, a tiny number in any dtype, makes that write show."""
        memory = self.add(tensor)
        if is_float(tensor) and memory.size > 0:
            storage_as(tensor, torch.uint8, 0, min(memory.size, 8)).fill_(MARKER)
            self.note_written(tensor, memory)
        memory.is_blank, memory.raw_writer = True, stack

    def await_twins(self, tensor: Tensor, memory: Memory) -> None:
        """Waits for the twins of the collectives that write the tensor."""
        if memory.transfers and tensor.numel() > 0:
            first, end = byte_range(tensor)
            for transfer in [t for t in memory.transfers if t.first < end and first < t.end]:
                self.drop_transfer(tensor, memory, transfer)

    def ask_checksums(
        self,
        tensor: Tensor,
        memory: Memory,
        first: int,
        end: int,
        receive: Callable[[dict[int, int]], None],
    ) -> None:
        """Of the blocks with some of these bytes. What a collective is writing is left out."""
        blocks = blocks_between(first, end)
        if not blocks:
            return
        holes = [(t.first, t.end) for t in memory.transfers]
        touched = {block for hole in holes for block in blocks_between(*hole) if block in blocks}
        if len(touched) < len(blocks):
            self.readback.ask(
                checksums(tensor, blocks, memory.size),
                lambda sums: receive(
                    {b: s for b, s in zip(blocks, sums, strict=True) if b not in touched}
                ),
            )
        for block in touched:
            begin, stop = block * BLOCK, min((block + 1) * BLOCK, memory.size)
            if not any(hole[0] <= begin and stop <= hole[1] for hole in holes):
                self.readback.ask(
                    checksum_without(tensor, block, memory.size, holes),
                    partial(lambda block, sums: receive({block: sums[0]}), block),
                )

    def verify(
        self, tensor: Tensor, memory: Memory, writer: str, overwritten: bool = False
    ) -> None:
        """Takes the twin from the real values wherever those changed without an operator.

        Inside a batch of the readback, that happens for a device's tensor only at its end.
        """
        self.await_twins(tensor, memory)
        if tensor.numel() > 0 and not (overwritten and (memory.is_blank or covers_storage(tensor))):
            compare = partial(self.compare, tensor, memory, writer)
            self.ask_checksums(tensor, memory, *byte_range(tensor), compare)

    def compare(self, tensor: Tensor, memory: Memory, writer: str, now: dict[int, int]) -> None:
        changed = [block for block in now if memory.checksums.get(block, now[block]) != now[block]]
        memory.checksums.update(now)
        if not changed:
            return
        self.raw_writes += 1
        memory.is_blank = memory.is_marked = False
        memory.sources |= self.lose(writer, tensor.dtype, stack=memory.raw_writer)
        for block in changed:
            first, end = block * BLOCK, min((block + 1) * BLOCK, memory.size)
            for transfer in sorted(memory.transfers, key=lambda each: each.first):
                if transfer.first < end and first < transfer.end:  # its twin is being written
                    self.retake(tensor, memory, first, max(first, transfer.first))
                    first = min(transfer.end, end)
            self.retake(tensor, memory, first, end)

    def retake(self, tensor: Tensor, memory: Memory, first: int, end: int) -> None:
        if memory.dtype is not None:
            for pages in memory.pages or ():
                pages.forget(first // memory.dtype.itemsize, end // memory.dtype.itemsize)
        if memory.twin is not None and memory.dtype is not None:
            size = memory.dtype.itemsize
            real = storage_as(tensor, memory.dtype, first - first % size, end)
            memory.twin[first // size :][: len(real)] = real

    def note_written(self, tensor: Tensor, memory: Memory) -> None:
        memory.is_blank = memory.is_marked = memory.may_be_table = False
        memory.raw_writer = None
        self.await_twins(tensor, memory)
        if tensor.numel() > 0:
            self.ask_checksums(tensor, memory, *byte_range(tensor), memory.checksums.update)

    def begin_transfer(
        self, tensor: Tensor, wait: Callable[[], None], awaits_copy: bool
    ) -> Transfer:
        memory = self.find(tensor) or self.add(tensor)
        transfer = Transfer(*byte_range(tensor), wait, awaits_copy)
        memory.is_blank = memory.is_marked = False
        memory.transfers.append(transfer)
        for block in blocks_between(transfer.first, transfer.end):
            memory.checksums.pop(block, None)
        if is_float(tensor):
            with self.readback.batch():
                self.ask_checksums(
                    tensor, memory, transfer.first, transfer.end, memory.checksums.update
                )
        return transfer

    def drop_transfer(self, tensor: Tensor, memory: Memory, transfer: Transfer) -> None:
        """Waits for its twin. A raw kernel may meanwhile have filled a bucket next to it."""
        transfer.wait()

        def compare_then_forget(now: dict[int, int]) -> None:
            self.compare(tensor, memory, UNKNOWN_WRITER, now)
            for block in now:
                memory.checksums.pop(block, None)

        if is_float(tensor):
            self.ask_checksums(tensor, memory, transfer.first, transfer.end, compare_then_forget)
        transfer.has_ended = True
        memory.transfers = [t for t in memory.transfers if not t.has_ended]

    def end_transfer(
        self, storage: torch.UntypedStorage, dtype: torch.dtype, transfer: Transfer
    ) -> None:
        """Call once the real collective has written its result."""
        memory = self.memories.get(storage)
        if memory is None or memory.size != storage.nbytes():
            return
        whole = torch.empty(0, dtype=dtype, device=storage.device)
        whole.set_(storage, 0, (memory.size // dtype.itemsize,), (1,))
        self.drop_transfer(whole, memory, transfer)
        if is_float(whole) or memory.twin is not None:
            self.ask_checksums(whole, memory, transfer.first, transfer.end, memory.checksums.update)

    def view(self, tensor: Tensor, memory: Memory, create: bool = False) -> Tensor | None:
        """The tensor's part of the twin. With `create`, an exact storage gets a twin first."""
        dtype = tensor.dtype.to_real()
        if (memory.twin is not None or memory.pages) and memory.dtype != dtype:
            memory.sources |= self.lose("one storage that holds several dtypes", dtype)
            memory.twin = memory.pages = None
        if memory.pages and not create and is_small_part(tensor):
            return PagedView(tensor, memory.pages[0])[...]
        if memory.twin is None:
            if not create and not memory.pages:
                return None
            whole = storage_as(tensor, dtype, 0, memory.size)
            with torch.inference_mode(False):
                memory.dtype, memory.twin = dtype, whole.to(torch.float64, copy=True)
            if memory.pages:
                memory.pages[0].copy_into(memory.twin)
                memory.pages = None
        self.parking.use(memory, tensor.device)
        flat = memory.twin
        if tensor.is_complex():
            flat = torch.view_as_complex(flat[: len(flat) // 2 * 2].view(-1, 2))
        view = flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        view = view.conj() if tensor.is_conj() else view
        return negated_view(view) if tensor.is_neg() else view

    def wherever(self, tensor: Tensor) -> Tensor:
        """The tensor's twin, even if that is on the host, or else the tensor."""
        memory = self.find(tensor)
        if memory is not None and memory.pages:
            self.view(tensor, memory, create=True)
        if memory is None or memory.twin is None or memory.dtype != tensor.dtype:
            return tensor
        return memory.twin.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def page(self, tensor: Tensor, memory: Memory, is_packed: bool) -> None:
        """Says that the tensor is a cache. If it has a whole twin already, it keeps that."""
        if memory.twin is None and memory.pages is None and tensor.is_floating_point():
            memory.dtype, memory.pages = (
                tensor.dtype,
                (Pages(tensor, is_packed), Pages(tensor, is_packed)),
            )

    def adopt(self, tensor: Tensor, memory: Memory, wide: Tensor, is_fresh: bool) -> None:
        """Makes `wide` the twin of a new tensor. If nothing else holds it, it is not copied."""
        fits = wide.dtype == torch.float64 and wide.stride() == tensor.stride()
        if is_fresh and fits and covers_storage(tensor) and covers_storage(wide):
            memory.dtype, memory.twin = tensor.dtype, wide.as_strided((wide.numel(),), (1,))
            return self.parking.use(memory, tensor.device) if wide.device == tensor.device else None
        view = self.view(tensor, memory, create=True)
        assert view is not None
        # An expanded result has one element for many.
        once = tuple(slice(None) if step else slice(1) for step in view.stride())
        view[once] = wide[once]
