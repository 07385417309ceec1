"""Patches for what a process group does outside the dispatcher: waiting, coalescing and options."""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardiff.compat import BEGIN_COALESCING, END_COALESCING, Future, unobserved
from shardiff.shadow.escapes import wrap_attribute
from shardiff.shadow.mode import TwinMode


def premultiplier_in(arguments: list[Any]) -> Tensor | None:
    """The factor of a PREMUL_SUM, if it is a tensor. The dispatcher's copy does not show it."""
    for argument in arguments:
        op = getattr(argument, "reduceOp", argument)
        if type(op) is dist.ReduceOp and isinstance(factor := op.__getstate__()[1], Tensor):  # type: ignore[index]
            return factor
    return None


def watch_process_groups(mode: TwinMode, cleanup: ExitStack) -> None:
    wrap, collectives = partial(wrap_attribute, cleanup), mode.collectives
    in_flight, messages = collectives.in_flight, collectives.messages

    def note_wait(work: Any = None) -> None:
        if isinstance(work, dist.Work):
            messages.note_wait(work)
        if in_flight.collectives and not mode.is_over:
            with unobserved():
                in_flight.note_wait(work)

    def wait(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        note_wait(args[0] if args else None)
        return result

    def begin_group(original: Any, /, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        in_flight.begin_group()
        messages.begin_group()

    def end_group(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        work = original(*args, **kwargs)
        with unobserved():
            in_flight.end_group(work)
        messages.end_group(work)
        return work

    def reduce(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        collectives.premultiplier = premultiplier_in([*args, *kwargs.values()])
        try:
            return original(*args, **kwargs)
        finally:
            collectives.premultiplier = None

    # DDP waits in C++, before backward() returns.
    for owner, name in (
        (dist.Work, "wait"),
        (Future, "wait"),
        (torch.autograd, "backward"),
    ):
        wrap(owner, name, wait)
    wrap(dist.ProcessGroup, BEGIN_COALESCING, begin_group)
    wrap(dist.ProcessGroup, END_COALESCING, end_group)
    for name in dir(dist.ProcessGroup):
        if "reduce" in name and not name.startswith("__"):
            wrap(dist.ProcessGroup, name, reduce)
