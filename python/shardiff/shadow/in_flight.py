"""Collectives that have been started, until the program waits for them.

What a collective writes has no checksum until then. One must be taken before the program goes on,
or a raw kernel, such as Megatron's clipping, could change the result unnoticed.
"""

from __future__ import annotations

import threading
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from weakref import ref

import torch
import torch.distributed as dist
from torch import Tensor

from shardiff.compat import Future
from shardiff.shadow.twins import Transfer, Twins, byte_range

# As they are when no capture has patched them, so that they do not count as the program's waits.
WAIT, IS_COMPLETED, GET_FUTURE = dist.Work.wait, dist.Work.is_completed, dist.Work.get_future
IS_DONE = Future.done


def work_in(result: Any) -> dist.Work | None:
    """NCCL gives none for a blocking call, or for one in a coalesced group."""
    boxed = result[-1] if isinstance(result, tuple) else result
    return dist.Work.unbox(boxed) if isinstance(boxed, torch.ScriptObject) else None


def has_done_future(work: dist.Work) -> bool:
    with suppress(RuntimeError):  # a receive has no future
        return bool(IS_DONE(GET_FUTURE(work)))
    return False


@dataclass(eq=False)
class Collective:
    work: dist.Work | None  # the real one's, or its coalesced group's
    written: list[tuple[ref[torch.UntypedStorage], torch.dtype, Transfer]]
    # In a group, NCCL keeps no reference to what it is given, and starts only at the group's end.
    twin_operands: Any
    thread: int = field(default_factory=threading.get_ident)  # that started it

    def has_result(self) -> bool:
        """Gloo wakes whoever waits for the future, as DDP does, just before it marks its Work.

        On a device, a future is done as soon as the collective is queued.
        """
        if self.work is None:
            return False
        storages = [own() for own, _, _ in self.written]
        is_on_host = storages and all(s is not None and s.device.type == "cpu" for s in storages)
        return bool(is_on_host and has_done_future(self.work)) or IS_COMPLETED(self.work)


class InFlight:
    def __init__(self, twins: Twins) -> None:
        self.twins = twins
        self.collectives: list[Collective] = []
        self.coalesced: list[Collective] | None = None  # those that are being coalesced
        self.lock = threading.Lock()  # a future's callbacks run in the backend's threads

    def add(
        self,
        result: Any,
        written: list[tuple[Tensor, Transfer]],
        twin_operands: Any,
        is_blocking: bool,
    ) -> None:
        """`is_blocking` is whether a call that gave no Work has finished, in its stream's order."""
        work = work_in(result)
        storages = [(ref(t.untyped_storage()), t.dtype, transfer) for t, transfer in written]
        collective = Collective(work, storages, twin_operands if work is None else None)
        if work is None and self.coalesced is None and is_blocking:
            return self.settle([collective])
        if work is None and self.coalesced is not None:
            self.coalesced.append(collective)
        if storages or work is None:
            with self.lock:
                self.collectives.append(collective)

    def begin_group(self) -> None:
        self.coalesced = []

    def end_group(self, work: dist.Work | None) -> None:
        group, self.coalesced = self.coalesced or [], None
        for collective in group:
            collective.work = work
        if work is None:
            self.settle(group)

    def note_wait(self, work: dist.Work | None = None, tensor: Tensor | None = None) -> None:
        """The program has waited for that Work or that tensor, or for something unknown."""
        storage = None if tensor is None else tensor.untyped_storage()
        span = None if tensor is None else byte_range(tensor)

        def has_ended(each: Collective) -> bool:
            if each.work is None:
                return False
            is_awaited = each.work is work or any(
                own() is storage and (transfer.first, transfer.end) == span
                for own, _, transfer in each.written
            )
            return is_awaited or each.has_result()

        self.settle(list(filter(has_ended, self.collectives)))

    def poll(self) -> None:
        """For a Work that C++ has waited for. Another thread's is left to that thread."""
        own = (each for each in self.collectives if each.thread == threading.get_ident())
        self.settle([each for each in own if each.work is not None and IS_COMPLETED(each.work)])

    def drop_settled(self) -> None:
        """A Work holds its tensors. One whose result an operator has used is needed no more."""
        with self.lock:
            self.collectives = [
                each
                for each in self.collectives
                if each.twin_operands is not None
                or not all(transfer.has_ended for _, _, transfer in each.written)
            ]

    def settle(self, ended: list[Collective]) -> None:
        if not ended:
            return
        with self.lock:
            self.collectives = [each for each in self.collectives if each not in ended]
        with self.twins.readback.batch():
            for collective in ended:
                for reference, dtype, transfer in collective.written:
                    storage = reference()
                    if storage is not None and not transfer.has_ended:
                        self.twins.end_transfer(storage, dtype, transfer)
