"""Reading a tensor for an operator: its twin, where it came from, and what was lost."""

from __future__ import annotations

import threading
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from shardiff.compat import base_of, in_backward
from shardiff.format.schema import Phase, Sources
from shardiff.record.observer import Observer
from shardiff.record.rules import NARROW_ARGUMENTS
from shardiff.shadow.checksums import storage_as
from shardiff.shadow.footprint import Footprint
from shardiff.shadow.operators import Operator
from shardiff.shadow.races import RaceWatch
from shardiff.shadow.streams import StreamWatch
from shardiff.shadow.tables import note_table
from shardiff.shadow.twins import NOTHING, UNKNOWN_WRITER, Memory, Twins, covers_storage
from shardiff.tensors import dtype_name, has_values, is_float

FEW_NUMBERS = 4
LARGEST_SUMMED_STORAGE = 1 << 24  # bytes. A larger one may hold the whole data set


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    if dtype.is_complex:
        return torch.complex128
    return torch.float64 if dtype.is_floating_point else dtype


def is_rounded(tensor: Tensor) -> bool:
    """Whether it has numbers, such as 1/3, that were probably longer before."""
    is_narrow = tensor.is_floating_point() and tensor.dtype != torch.float64
    return is_narrow and bool((tensor.double() * 256 % 1 > 0).any())


def is_weight(tensor: Tensor) -> bool:
    return any(isinstance(each, torch.nn.Parameter) for each in (tensor, base_of(tensor)))


class Inside(threading.local):
    form: str | None = None  # the function that is running, if it has a wide form

    @contextmanager
    def a_form(self, name: str | None) -> Iterator[None]:
        outer, self.form = self.form, name
        try:
            yield
        finally:
            self.form = outer


class Operands:
    def __init__(self, observer: Observer) -> None:
        self.observer = observer
        self.twins = Twins(self.lose)
        self.races, self.streams = RaceWatch(observer), StreamWatch(observer)
        self.writer = UNKNOWN_WRITER
        self.footprints: list[Footprint] = []  # of the custom operators that are running
        self.inside = Inside()
        self.expects_literal = False  # a new tensor whose exact values are known

    def lose(
        self, what: str, dtype: torch.dtype, reason: str = "", stack: int | None = None
    ) -> Sources:
        """A raw write is noticed later, so its line is known only from `stack`, if at all."""
        event, graph = (
            self.observer.event_like("lost", what, dtype_name(dtype.to_real())),
            self.observer.graph,
        )
        if event.stack is None and what == UNKNOWN_WRITER and stack is None:
            event.stack, event.reason = self.observer.stepping or (None, "")
        elif event.stack is None:
            event.stack, event.reason = stack if what == UNKNOWN_WRITER else graph.here()[0], reason
        event.count += 1
        return frozenset([event.node])

    def memory_of(self, tensor: Tensor) -> Memory:
        """A storage that is seen for the first time is taken as exact."""
        memory = self.twins.find(tensor)
        if memory is not None:
            return memory
        # A loss weight such as 1/3 may have been rounded before the capture began.
        if tensor.numel() == 1 and covers_storage(tensor) and is_rounded(tensor):
            what, dtype = "a number that was rounded before the capture", dtype_name(tensor.dtype)
            event = self.observer.event("constant", what, dtype, value=float(tensor))
            return self.twins.add_earlier(tensor, event)
        memory = self.twins.add_earlier(tensor, self.note_earlier(tensor))
        memory.may_be_table = is_float(tensor) and not is_weight(tensor)
        return memory

    def note_if_table(self, tensor: Tensor) -> None:
        """Call before an operator reads it."""
        if self.observer.running and has_values(tensor):
            memory = self.memory_of(tensor)
            if memory.may_be_table and is_float(tensor):
                memory.may_be_table = False
                memory.sources |= note_table(tensor, memory, self.twins, self.observer)

    def note_earlier(self, tensor: Tensor) -> Sources:
        """Data that was computed before the capture may have been rounded otherwise on each side.

        Its whole storage is summed, since a rank or a micro-batch may use a slice of it.
        """
        is_data = self.observer.graph.phase is Phase.FORWARD and not in_backward()
        if (
            not is_data
            or is_weight(tensor)
            or not tensor.is_floating_point()
            or tensor.itemsize < 2
        ):
            return NOTHING
        size = tensor.untyped_storage().nbytes()
        is_small = size <= LARGEST_SUMMED_STORAGE
        values = storage_as(tensor, tensor.dtype, 0, size) if is_small else tensor.detach()
        values = values if values.dim() else values[None]
        longest = max(range(values.dim()), key=values.size)
        runs = values.chunk(values.nbytes // LARGEST_SUMMED_STORAGE + 1, longest)
        parts = (torch.stack([run.sum(), run.square().sum()]) for run in map(Tensor.double, runs))
        sums = torch.stack(list(parts)).sum(0).nan_to_num(0, 0, 0)
        what, dtype = "a tensor that was computed before the capture", dtype_name(tensor.dtype)
        event = self.observer.new_event("earlier", what, dtype, values.numel())

        def receive(bits: list[int]) -> None:
            event.value, event.squares = array("d", array("q", bits).tobytes())

        self.twins.readback.ask(sums.view(torch.int64), receive)
        return frozenset([event.node])

    def note_use(self, tensor: Tensor, writes: bool, queued_in: str | None = None) -> None:
        """By the program itself. The capture's own reads need no wait."""
        self.races.note_use(tensor, writes, queued_in)
        self.streams.note_use(tensor, writes)

    def read(self, tensor: Tensor, overwritten: bool = False) -> Sources:
        """Call before an operator uses the tensor. Returns where its values came from."""
        self.verify(tensor, overwritten)
        return self.sources_of(tensor, overwritten)

    def read_all(self, tensors: list[Tensor], overwritten: Sequence[Tensor] = ()) -> Sources:
        """Waits for a device once. Returns where the values of `tensors` came from."""
        with self.twins.readback.batch():
            for tensor in tensors:
                self.note_if_table(tensor)
                self.verify(tensor, False)
            for tensor in overwritten:
                self.verify(tensor, True)
        return NOTHING.union(*(self.sources_of(tensor, False) for tensor in tensors))

    def verify(self, tensor: Tensor, overwritten: bool) -> None:
        if has_values(tensor):
            memory = self.memory_of(tensor)
            if is_float(tensor) or memory.twin is not None:
                self.twins.verify(tensor, memory, self.writer, overwritten)

    def sources_of(self, tensor: Tensor, overwritten: bool) -> Sources:
        if not has_values(tensor):
            is_lost = is_float(tensor) and not tensor.is_meta
            return self.lose(f"a {tensor.layout} tensor", tensor.dtype) if is_lost else NOTHING
        memory = self.memory_of(tensor)
        if overwritten and covers_storage(tensor):
            return NOTHING
        if memory.twin is not None and memory.dtype is not None and not is_float(tensor):
            return memory.sources | self.lose("floats that were viewed as integers", memory.dtype)
        return memory.sources_of(tensor)

    def widen(self, value: Any, written: bool = False) -> Any:
        if isinstance(value, (list, tuple)):
            return type(value)(self.widen(item, written) for item in value)
        if isinstance(value, torch.dtype):
            return wide_dtype(value)
        if not isinstance(value, Tensor):
            return value
        if not is_float(value):  # it has no twin, and must not be written twice
            return value.clone() if written else value
        twin = self.twins.view(value, self.memory_of(value), written) if has_values(value) else None
        return value.to(wide_dtype(value.dtype), copy=written) if twin is None else twin

    def wide_arguments(
        self,
        operator: Operator,
        named: dict[str, Any],
        has_floats: bool,
        widen: Callable[[Any, bool], Any] | None = None,
    ) -> dict[str, Any]:
        """`widen` takes the place of the method of that name."""
        wide, widen = {}, widen or self.widen
        for name, value in named.items():
            stays = name in NARROW_ARGUMENTS or (name == "lr" and "fused" in operator.name)
            wide[name] = value if stays else widen(value, name in operator.written)
        # A non_blocking copy to the host cannot be checksummed until it has arrived. The twin's
        # copy comes after it on the same stream, so making that one blocking waits for both.
        if wide.get("non_blocking"):
            wide["non_blocking"] = False
        if has_floats:
            return wide
        # Integers can round too: count / total, count.to(bf16), full((), 0.1).
        if operator.takes_dtype:
            return wide | {"dtype": wide.get("dtype") or torch.float64}
        return {
            name: value.double() if isinstance(value, Tensor) and name != "condition" else value
            for name, value in wide.items()
        }

    def note_import(self, tensor: Tensor) -> None:
        """It comes from NumPy or a pickle. If it left a tensor before, its twin stayed behind."""
        is_new = has_values(tensor) and self.twins.find(tensor) is None
        if not is_new or self.expects_literal or not is_float(tensor) or not tensor.numel():
            return
        dtype, sources = dtype_name(tensor.dtype.to_real()), NOTHING
        if tensor.dim():
            sources |= self.observer.event("imported", "NumPy or pickle", dtype)
        # Such as a norm that went through .item() and then torch.FloatTensor([norm]).
        if tensor.numel() <= FEW_NUMBERS and is_rounded(tensor):
            what = "a number that NumPy or torch.FloatTensor rounded"
            sources |= self.observer.event("constant", what, dtype, value=float(tensor.sum()))
        self.twins.add(tensor, sources)
