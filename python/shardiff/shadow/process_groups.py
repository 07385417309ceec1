"""Patches for what a process group does outside the dispatcher: waiting, coalescing and options."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardiff.compat import (
    BEGIN_COALESCING,
    END_COALESCING,
    AsyncCollectiveTensor,
    Future,
    unobserved,
)
from shardiff.shadow.escapes import wrap_attribute
from shardiff.shadow.mode import TwinMode

COLLECTIVE_METHOD = re.compile("reduce|gather|scatter|broadcast|all_?to_?all|send|recv")


def premultiplier_in(arguments: list[Any]) -> Tensor | None:
    """The factor of a PREMUL_SUM, if it is a tensor. The dispatcher's copy does not show it."""
    for argument in arguments:
        op = getattr(argument, "reduceOp", argument)
        if type(op) is dist.ReduceOp and isinstance(factor := op.__getstate__()[1], Tensor):  # type: ignore[index]
            return factor
    return None


def watch_starts(mode: TwinMode, cleanup: ExitStack) -> None:
    wrap, collectives = partial(wrap_attribute, cleanup), mode.collectives
    in_flight, messages, races = collectives.in_flight, collectives.messages, mode.operands.races

    def start(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        collectives.premultiplier = premultiplier_in([*args, *kwargs.values()])
        try:
            with races.python_call() as started:
                work = original(*args, **kwargs)
        finally:
            collectives.premultiplier = None
        races.note_work(work, started)
        if in_flight.coalesced is not None:
            races.coalesced += started
        return work

    def begin_group(original: Any, /, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        in_flight.begin_group()
        messages.begin_group()

    def end_group(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        work = original(*args, **kwargs)
        with unobserved():
            in_flight.end_group(work)
        messages.end_group(work)
        races.note_work(work, races.coalesced)
        races.coalesced = []
        return work

    def barrier(original: Any, group: Any, /, *args: Any, **kwargs: Any) -> Any:
        races.note_barrier(group.group_name)
        return original(group, *args, **kwargs)

    wrap(dist.ProcessGroup, BEGIN_COALESCING, begin_group)
    wrap(dist.ProcessGroup, END_COALESCING, end_group)
    wrap(dist.ProcessGroup, "barrier", barrier)
    for name in dir(dist.ProcessGroup):
        if COLLECTIVE_METHOD.search(name) and not name.startswith("__"):
            wrap(dist.ProcessGroup, name, start)


def watch_waits(mode: TwinMode, cleanup: ExitStack) -> None:
    wrap, collectives = partial(wrap_attribute, cleanup), mode.collectives
    in_flight, races, streams = collectives.in_flight, mode.operands.races, mode.operands.streams

    def wait(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        work = args[0] if args and isinstance(args[0], dist.Work) else None
        # Before the wait itself, in which Gloo may copy the result.
        if work is None:
            races.note_future_wait()
        else:
            races.note_wait(work)
        result = original(*args, **kwargs)
        streams.note_wait()
        if work is not None:
            collectives.messages.note_wait(work)
        if in_flight.collectives and not mode.is_over:
            with unobserved():
                in_flight.note_wait(work)
        return result

    def poll(original: Any, work: dist.Work) -> Any:
        is_completed = original(work)
        if is_completed:
            races.note_wait(work)
        return is_completed

    def get_future(original: Any, work: dist.Work) -> Any:
        races.note_future(work)
        return original(work)

    def poll_future(original: Any, future: Any) -> Any:
        is_done = original(future)
        if is_done:
            races.note_future_wait()
        return is_done

    def add_callback(original: Any, future: Any, callback: Callable[..., Any]) -> Any:
        def after_wait(*args: Any) -> Any:
            races.note_future_wait()
            return callback(*args)

        return original(future, after_wait)

    def trigger_wait(original: Any, tensor: Any) -> Any:
        """The capture may be the first to ask, and the program's own use then waits no more."""
        races.note_tensor_wait(tensor.elem)
        return original(tensor)

    # DDP waits in C++, before backward() returns.
    for owner, name in ((dist.Work, "wait"), (Future, "wait"), (torch.autograd, "backward")):
        wrap(owner, name, wait)
    wrap(AsyncCollectiveTensor, "trigger_wait", trigger_wait)
    wrap(dist.Work, "is_completed", poll)
    wrap(dist.Work, "get_future", get_future)
    wrap(Future, "done", poll_future)
    for name in ("then", "add_done_callback"):
        wrap(Future, name, add_callback)
