"""Collectives on twins. Each is started just before the real one, and awaited at its next use."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardiff.compat import source_rank, tree_map
from shardiff.format.schema import Sources
from shardiff.rendezvous.presence import Channel, Presence
from shardiff.shadow.in_flight import IS_COMPLETED, WAIT, InFlight, has_done_future, work_in
from shardiff.shadow.messages import MessageLog
from shardiff.shadow.operands import Operands
from shardiff.shadow.operators import Operator
from shardiff.shadow.races import Unwaited, spans_of
from shardiff.shadow.twins import NOTHING, byte_range, covers_storage
from shardiff.tensors import has_values, is_float, tensors_in


class TwinWork:
    """Gloo's send and receive can be waited for only once."""

    def __init__(self, result: Any) -> None:
        self.work = work_in(result)
        self.real: dist.Work | None = None  # if that can be waited for twice
        self.then: Callable[[], None] | None = None

    def wait(self) -> None:
        work = self.work
        if work is not None:
            WAIT(work)
            self.work = None

    def wait_for_result(self) -> None:
        self.wait()
        real, self.real = self.real, None
        # Gloo runs a future's callbacks before it marks the Work, so they must not wait for that.
        if real is not None and not has_done_future(real):
            WAIT(real)
        then, self.then = self.then, None
        if then is not None:
            then()

    def is_done(self) -> bool:
        return self.work is None or IS_COMPLETED(self.work)


def channel_of(named: dict[str, Any]) -> Channel:
    group = dist.ProcessGroup.unbox(named["process_group"])
    ranks = dist.get_process_group_ranks(group)
    peer = named.get("dst", named.get("src"))
    if peer is not None:
        ranks = sorted({dist.get_rank(), ranks[peer]})
    return group.group_name, tuple(ranks)


def sent_and_received(
    operator: Operator, args: tuple[Any, ...], named: dict[str, Any]
) -> tuple[list[Tensor], list[Tensor]]:
    """The first argument of every collective but send is what it writes."""
    first, rest = tensors_in(args[0]), tensors_in(args[1:])
    if operator.rule.only_sends:
        return first, []
    is_root = operator.name == "c10d::broadcast_" and (
        named["root_rank"] == dist.ProcessGroup.unbox(named["process_group"]).rank()
    )
    return (first if is_root or operator.rule.reduces_in_place else rest), first


def receive_from_anyone(
    named: dict[str, Any], twins: list[Tensor], all_inside: Callable[[Channel], bool]
) -> tuple[Any, int]:
    """Waits for the twin's message. The real one must come from the same rank, which it returns."""
    boxed, tag = named["process_group"], named["tag"]
    work = dist.Work.unbox(torch.ops.c10d.recv_any_source_(twins, boxed, tag))
    WAIT(work)
    source = source_rank(work)
    all_inside(channel_of(named | {"src": source}))  # keeps the count of messages in step
    return torch.ops.c10d.recv_(named["tensors"], boxed, source, tag), source


class Collectives:
    def __init__(self, operands: Operands) -> None:
        self.operands, self.twins, self.observer = operands, operands.twins, operands.observer
        self.presence = Presence()
        self.works: list[TwinWork] = []
        self.in_flight = InFlight(self.twins)
        self.messages = MessageLog(self.observer.graph)
        self.premultiplier: Tensor | None = None  # of the PREMUL_SUM that is being called

    def communicate(self, func: Any, operator: Operator, args: Any, kwargs: Any) -> Any:
        named = operator.bind(args, kwargs)
        if "process_group" not in named:
            return func(*args, **kwargs)
        sent, received = sent_and_received(operator, args, named)
        channel = channel_of(named)
        is_queued = not operator.rule.is_point_to_point and not all(
            t.is_cpu for t in sent + received
        )
        only_sent = [] if operator.rule.reduces_in_place else sent
        only_received = [t for t in received if not any(t is each for each in only_sent)]
        for tensors, writes in ((only_sent, False), (only_received, True)):
            for tensor in tensors:
                self.operands.note_use(tensor, writes, channel[0] if is_queued else None)
        sources = self.operands.read_all(sent, overwritten=received)
        for tensor in filter(has_values, received):
            if not covers_storage(tensor):  # the node will stand for the rest of the buffer too
                sources |= self.operands.memory_of(tensor).sources
        self.in_flight.drop_settled()
        floats = [tensor for tensor in sent + received if is_float(tensor)]
        work, twin_operands, has_twins = TwinWork(None), None, False
        if floats and operator.name == "c10d::recv_any_source_":
            twins = self.operands.widen(args[0], written=True)
            result, named["src"] = receive_from_anyone(named, twins, self.presence.all_inside)
            has_twins = True
        elif floats and all(map(has_values, floats)) and self.presence.all_inside(channel):
            twin_operands = self.twin_operands(operator, args, bool(received))
            work, has_twins = TwinWork(func(*twin_operands, **kwargs)), True
            self.works = [*(w for w in self.works if not w.is_done()), work]
            result = func(*args, **kwargs)
        else:
            result = func(*args, **kwargs)
            sources |= self.drop_twins(f"{operator.name} without twins", floats, received)
        entry = self.messages.add(operator, named, sources, has_twins)
        self.messages.note_start(entry, work_in(result), received)
        sources = frozenset([entry["node"]])
        spans = spans_of(only_sent), spans_of(only_received)
        self.operands.races.note_start(
            Unwaited(operator.name, entry["node"], channel[0], *spans, is_queued),
            is_functional=self.operands.writer.startswith("_c10d_functional::")
            and work_in(result) is not None,
        )
        if twin_operands is not None and len(received) == 1:
            twin = tensors_in(twin_operands[0])[0]
            work.then = partial(self.observer.graph.summarise, entry["node"], twin)
        # Gloo ends a reduce-scatter, inside wait(), with a copy from a buffer of its own.
        awaits_copy = "reduce_scatter" in operator.name and all(t.is_cpu for t in received)
        # A recorded tensor may be one that the program has not waited for yet.
        if all(t.is_cpu for t in received) and not (awaits_copy or operator.rule.is_point_to_point):
            work.real = work_in(result)
        written = []
        for tensor in filter(has_values, received):
            written.append(
                (tensor, self.twins.begin_transfer(tensor, work.wait_for_result, awaits_copy))
            )
            memory = self.operands.memory_of(tensor)
            memory.sources, memory.step_written = sources, self.observer.step
            self.operands.streams.note_written(tensor, entry["node"])
        self.in_flight.add(
            result, written, twin_operands, is_blocking=not operator.rule.is_point_to_point
        )
        return result

    def twin_operands(self, operator: Operator, args: Any, receives: bool) -> list[Any]:
        """What is sent is copied, since the real buffer may be reused before the twin has gone."""
        first = self.operands.widen(args[0], written=True) if receives else self.copies(args[0])
        operands = [first, *self.copies(args[1:])]
        if self.premultiplier is not None:
            # NCCL would read the narrow factor as fp64. So the twins are multiplied here, and go
            # through a plain SUM.
            self.operands.read(self.premultiplier)
            for tensor in tensors_in(first if operator.rule.reduces_in_place else operands[1]):
                tensor.mul_(self.operands.widen(self.premultiplier).reshape(()))
            operands[operator.arguments.index("reduce_op")] = torch.classes.c10d.ReduceOp()
        return operands

    def drop_twins(self, what: str, floats: list[Tensor], received: list[Tensor]) -> Sources:
        sources = self.operands.lose(what, floats[0].dtype) if floats else NOTHING
        for tensor in filter(has_values, received):
            memory = self.operands.memory_of(tensor)
            if memory.twin is not None and memory.dtype is not None:
                sources |= self.operands.lose(what, memory.dtype)
                memory.twin = None
        return sources

    def copies(self, value: Any) -> Any:
        return tree_map(
            lambda x: self.operands.widen(x).clone() if isinstance(x, Tensor) else x, value
        )

    def is_delivery(self, target: Tensor, source: Tensor) -> bool:
        if not has_values(target) or not has_values(source) or self.twins.find(source) is not None:
            return False
        memory, (first, end) = self.twins.find(target), byte_range(target)
        for transfer in memory.transfers if memory else ():
            if transfer.awaits_copy and (transfer.first, transfer.end) == (first, end):
                transfer.awaits_copy = False
                return True
        return False
