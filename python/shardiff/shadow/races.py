"""Notices a tensor that is used while a collective still has it.

Whether that does harm is a matter of timing, and a capture waits for every twin, which hides it.
But the order of the program's own calls is the same on every run.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
import torch.distributed as dist
from torch import Tensor

from shardiff.compat import in_backward, in_foreign_thread
from shardiff.record.observer import Observer
from shardiff.shadow.twins import byte_range
from shardiff.tensors import has_values


@dataclass(frozen=True)
class Span:
    storage: ref[torch.UntypedStorage]
    first: int
    end: int

    @classmethod
    def of(cls, tensor: Tensor) -> Span:
        return cls(ref(tensor.untyped_storage()), *byte_range(tensor))

    def overlaps(self, tensor: Tensor) -> bool:
        """A view with gaps may step over the span, so only its two ends are tested."""
        if self.storage() is not tensor.untyped_storage() or not tensor.numel():
            return False
        first, end = byte_range(tensor)
        if end - first <= tensor.nbytes:
            return self.first < end and first < self.end
        return self.first <= first < self.end or self.first < end <= self.end

    def contains(self, tensor: Tensor) -> bool:
        first, end = byte_range(tensor)
        is_inside = self.first <= first and end <= self.end
        return is_inside and self.storage() is tensor.untyped_storage()


@dataclass(eq=False)
class Unwaited:
    """One collective, from its start until the program waits for it."""

    name: str
    node: int
    group: str
    sent: list[Span]  # and left as it is
    received: list[Span]
    is_queued: bool  # NCCL runs a group's collectives one after another
    has_future: bool = False  # for which C++ may wait unseen, as DDP does for a hook's


def spans_of(tensors: list[Tensor]) -> list[Span]:
    return [Span.of(tensor) for tensor in tensors if has_values(tensor) and tensor.numel()]


class RaceWatch:
    """It follows the collectives whose Work was given to Python, and functional ones."""

    def __init__(self, observer: Observer) -> None:
        self.observer = observer
        self.unwaited: list[Unwaited] = []
        self.by_work: WeakKeyDictionary[dist.Work, list[Unwaited]] = WeakKeyDictionary()
        self.coalesced: list[Unwaited] = []
        self.call = threading.local()  # `started`: by the process group's method that is running
        self.lock = threading.Lock()  # a future's callbacks run in the backend's threads

    @contextmanager
    def python_call(self) -> Iterator[list[Unwaited]]:
        outer, self.call.started = getattr(self.call, "started", None), []
        try:
            yield self.call.started
        finally:
            self.call.started = outer

    def note_start(self, collective: Unwaited, is_functional: bool) -> None:
        if is_functional:
            self.follow([collective])
        elif getattr(self.call, "started", None) is not None:
            self.call.started.append(collective)

    def note_work(self, work: Any, started: list[Unwaited]) -> None:
        if isinstance(work, dist.Work) and started:
            self.by_work[work] = started
            self.follow([each for each in started if each not in self.unwaited])

    def follow(self, started: list[Unwaited]) -> None:
        with self.lock:
            alive = [
                each
                for each in self.unwaited
                if any(span.storage() is not None for span in each.sent + each.received)
            ]
            self.unwaited = alive + started

    def end(self, ended: list[Unwaited]) -> None:
        def has_ended(each: Unwaited) -> bool:
            return each in ended or any(
                each.is_queued and last.is_queued and each.group == last.group
                for last in ended
                if each.node < last.node
            )

        with self.lock:
            self.unwaited = [each for each in self.unwaited if not has_ended(each)]

    def note_wait(self, work: dist.Work) -> None:
        self.end(self.by_work.get(work, []))

    def note_future(self, work: dist.Work) -> None:
        for each in self.by_work.get(work, []):
            each.has_future = True

    def note_future_wait(self) -> None:
        """Futures are chained and joined in C++, so any wait may be for any of them."""
        self.end([each for each in self.unwaited if each.has_future])

    def note_tensor_wait(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage() if has_values(tensor) else None
        self.end([e for e in self.unwaited if any(s.storage() is storage for s in e.received)])

    def note_barrier(self, group: str) -> None:
        self.end([each for each in self.unwaited if each.group == group])

    def note_device_wait(self) -> None:
        def is_on_device(each: Unwaited) -> bool:
            storages = (span.storage() for span in each.sent + each.received)
            return any(s is not None and s.device.type != "cpu" for s in storages)

        self.end(list(filter(is_on_device, self.unwaited)))

    def note_use(self, tensor: Tensor, writes: bool, queued_in: str | None = None) -> None:
        """`queued_in` is the group, if the use is by a collective that waits its turn there."""
        if not self.unwaited or not has_values(tensor) or in_foreign_thread():
            return
        for each in self.unwaited:
            if (each.has_future and in_backward()) or (each.is_queued and each.group == queued_in):
                continue
            if writes:
                is_race = any(span.overlaps(tensor) for span in each.sent + each.received)
            else:  # a rank's own shard may lie in the buffer that is being gathered
                is_race = any(span.overlaps(tensor) for span in each.received) and not any(
                    span.contains(tensor) for span in each.sent
                )
            if is_race:
                self.observer.note_race(writes, each.name, each.node)
                return self.end([each])
