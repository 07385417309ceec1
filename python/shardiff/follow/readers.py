"""The reference takes batches that come from no DataLoader, as from a script's own file reader.

A batch is taken where it is first computed with: as a module's argument, or as that of a function
that does more than index, cast or copy. So the reference does all arithmetic on it by itself.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from contextlib import ExitStack
from enum import IntEnum, auto
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shardiff.compat import in_backward, unobserved, without_function_modes
from shardiff.follow.trail import Trail, are_equal, distinct
from shardiff.launch.model_search import has_parameters
from shardiff.record.source_lines import users_frames
from shardiff.shadow.escapes import wrap_attribute
from shardiff.tensors import has_values, named_tensors

ONLY_MOVES = re.compile(
    "__(get|set|getitem|len|iter)__|size|dim|numel|stride|element_size|data_ptr|is_.*"
    "|untyped_storage|view(_as)?|reshape|flatten|(un)?squeeze|transpose|permute|t|narrow|chunk"
    "|(tensor_)?split|unbind|unfold|(index_)?select|expand|stack|cat|pad(_sequence)?|contiguous"
    "|clone|detach|to|type|long|int|bool|float|half|bfloat16|cuda|cpu|pin_memory|(as_)?tensor"
)
LARGEST_BATCH = 1 << 26  # elements. A larger tensor is the data set


class Made(IntEnum):
    """What is made of several kinds is of the last."""

    OF_NOTHING = auto()  # as by arange() or zeros()
    BEFORE_TRAINING = auto()
    OF_DATA = auto()
    OF_TAKEN_DATA = auto()
    OF_WEIGHTS = auto()


class Readers(TorchFunctionMode):
    def __init__(self, trail: Trail, is_between_passes: Callable[[], bool]) -> None:
        super().__init__()
        self.trail, self.is_between_passes = trail, is_between_passes
        self.twin_of: Callable[[Tensor], Tensor | None] = lambda _: None
        self.is_training = False
        self.made: WeakKeyDictionary[torch.UntypedStorage, Made] = WeakKeyDictionary()
        self.lines: WeakKeyDictionary[torch.UntypedStorage, str] = WeakKeyDictionary()

    def watch(self, cleanup: ExitStack) -> None:
        cleanup.enter_context(self)
        wrap_attribute(
            cleanup, torch, "from_numpy", lambda make, array: self.note(make(array), Made.OF_DATA)
        )

    def is_watching(self) -> bool:
        is_wanted = self.is_training and (self.trail.leads or self.trail.follows)
        return is_wanted and self.is_between_passes() and not in_backward()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, given = getattr(func, "__name__", ""), (args, kwargs or {})
        if not self.is_watching() or "." in name:  # add.Tensor is from a dispatch mode of ours
            return func(*args, **given[1])
        tensors = [tensor for _, tensor in named_tensors(given)]
        if not ONLY_MOVES.fullmatch(name) or Made.OF_WEIGHTS in map(self.kind_of, tensors):
            self.before_use(name, given)
        is_literal = name in ("tensor", "as_tensor")
        kind = max([Made.OF_DATA if is_literal else Made.OF_NOTHING, *map(self.kind_of, tensors)])
        result = func(*args, **given[1])
        if kind is not Made.BEFORE_TRAINING:
            return self.note(result, kind)
        return (
            result if any(result is each for each in tensors) else self.note(result, Made.OF_DATA)
        )

    def kind_of(self, tensor: Tensor) -> Made:
        with unobserved():
            if tensor.requires_grad or not has_values(tensor):
                return Made.OF_WEIGHTS
            return self.made.get(tensor.untyped_storage(), Made.BEFORE_TRAINING)

    def note(self, result: Any, kind: Made) -> Any:
        with unobserved():
            for _, tensor in named_tensors(result) if self.is_training else ():
                if has_values(tensor):
                    self.made[tensor.untyped_storage()] = kind
                    if kind is Made.OF_DATA and tensor.untyped_storage() not in self.lines:
                        self.lines[tensor.untyped_storage()] = users_line()
        return result

    def before_module(self, module: nn.Module, arguments: Any) -> None:
        self.before_use("module", arguments, has_parameters(module))

    def after_module(self, result: Any) -> None:
        self.note(result, Made.OF_WEIGHTS)

    def before_use(self, user: str, arguments: Any, is_model: bool = False) -> None:
        for slot, tensor in named_tensors(arguments) if self.is_watching() else ():
            kind, has_gradients = self.kind_of(tensor), torch.is_grad_enabled()
            with unobserved():
                if kind is Made.OF_WEIGHTS or not tensor.dim() or tensor.numel() > LARGEST_BATCH:
                    continue
                stream = f"data {users_line()} {user} {slot} {has_gradients}"
                if self.trail.leads:
                    self.leave(stream, tensor, is_model and has_gradients)
                    continue
                taken = self.take(stream, tensor, kind)
            if taken is not None and tensor.is_floating_point():
                with without_function_modes():
                    tensor.copy_(taken)  # which gives it the ranks' twins too

    def leave(self, stream: str, tensor: Tensor, is_trained_on: bool) -> None:
        trail, twin = self.trail, self.twin_of(tensor)
        values = tensor.clone(), (tensor if twin is None else twin).clone()
        trail.leave(stream, values)
        if is_trained_on and not trail.counts["first batch"]:
            trail.leave("first batch", values[0])
            trail.job.tell("made", self.lines.get(tensor.untyped_storage(), users_line()))

    def begin_training(self) -> None:
        """The ranks that gave the model other data have a share each."""
        self.is_training = True
        firsts = distinct(self.trail.items("first batch", 0))
        if firsts:
            self.trail.shares = list(firsts)
            self.trail.share_size = len(next(iter(firsts.values())))

    def take(self, stream: str, own: Tensor, kind: Made) -> Tensor | None:
        """Returns the twin of what it took, if it took anything."""
        trail = self.trail
        number, turns = trail.next_number(stream), len(trail.shares) if trail.job.in_turn else 1
        items = trail.items(stream, number // max(turns, 1))
        parts, twins = ([items[rank][n] for rank in trail.shares if rank in items] for n in (0, 1))
        if len(parts) < 2 or kind is Made.OF_TAKEN_DATA or len(parts[0]) % trail.share_size:
            return None
        is_common = all(are_equal(parts[0], part) for part in parts)
        if is_common and (kind < Made.OF_DATA or not are_equal(parts[0], own)):
            return None
        turn = slice(number % turns, number % turns + 1) if trail.job.in_turn else slice(None)
        if len({part.shape[1:] for part in parts[turn]}) > 1:
            trail.note_join()
            trail.job.end("has batches of other widths, and no padding is known")
        taken = torch.cat(parts[turn])
        if are_equal(taken, own):
            return None
        # What is not sliced for a step may be a constant that the ranks should agree on.
        if kind is Made.BEFORE_TRAINING:
            trail.job.end("has a tensor that differs between the ranks, and is no batch")
        if len(taken) > len(own):
            trail.note_join()
            trail.facts.setdefault("enlarged", len(parts))
        line = self.lines.get(own.untyped_storage(), users_line())
        trail.adjusted.setdefault("samples", f"The reference took the ranks' batches from {line}.")
        own.data = taken.to(own)  # so that the script sees its new size
        self.made[own.untyped_storage()] = Made.OF_TAKEN_DATA
        return torch.cat(twins[turn])


def users_line() -> str:
    return next((f"{f['file']}:{f['line']}" for f in users_frames(sys._getframe())), "")
