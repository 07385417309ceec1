"""Runs a launch twice, and finds what it wrote: a kernel has no schema that would say."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from typing import Any

from torch import Tensor

from shardiff.compat import is_mode_enabled, is_mode_on, storage_key, tree_map, unobserved
from shardiff.format.schema import Sources
from shardiff.record.obstacles import is_out_of_memory
from shardiff.record.source_lines import users_code
from shardiff.shadow.checksums import blocks_between, checksums, storage_as
from shardiff.shadow.escapes import wrap_attribute
from shardiff.shadow.form_checks import Widen
from shardiff.shadow.mode import TwinMode
from shardiff.shadow.repeat import Repeater
from shardiff.shadow.triton.source import short_constants, source_of
from shardiff.shadow.triton.widening import (
    NoWideCopy,
    WideKernel,
    autotuner,
    launchers,
    reason_for,
)
from shardiff.shadow.twins import NOTHING, byte_range
from shardiff.tensors import has_values, is_float


def map_tensors(change: Callable[[Tensor], Any], arguments: Any) -> Any:
    """A tensor descriptor, and what triton.reinterpret returns, have theirs as `base`."""

    def map_leaf(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return change(leaf)
        if not isinstance(getattr(leaf, "base", None), Tensor):
            return leaf
        base = change(leaf.base)
        if base is leaf.base:
            return leaf
        if not hasattr(leaf, "block_shape"):
            raise NoWideCopy("is given a tensor as one of another dtype")
        return dataclasses.replace(leaf, base=base)

    return tree_map(map_leaf, arguments)


def tensors_among(arguments: Any) -> list[Tensor]:
    found: dict[int, Tensor] = {}
    map_tensors(lambda tensor: found.setdefault(id(tensor), tensor), arguments)
    return list(found.values())


def whole_storage(tensor: Tensor) -> Tensor:
    return storage_as(tensor, tensor.dtype, 0, tensor.untyped_storage().nbytes())


def at_place_of(tensor: Tensor, flat: Tensor) -> Tensor:
    return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


class Copies:
    """Of whole storages, since a kernel is given pointers, and two of them may overlap."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.flat = {(storage_key(t), t.dtype): whole_storage(t) for t in tensors}
        self.flat = {key: flat.clone() for key, flat in self.flat.items()}

    def of(self, tensor: Tensor) -> Tensor:
        if not tensor.numel():
            return tensor.double() if is_float(tensor) else tensor
        return at_place_of(tensor, self.flat[storage_key(tensor), tensor.dtype])

    def widened(self, widen: Widen) -> Copies:
        wide = Copies([])
        wide.flat = {k: widen(t) if is_float(t) else t.clone() for k, t in self.flat.items()}
        return wide


class Launch:
    """Make it before the real launch, and use it with the modes off."""

    def __init__(self, repeater: Repeater, name: str, arguments: Any) -> None:
        self.repeater, self.name, self.arguments = repeater, name, arguments
        self.operands, self.twins = repeater.operands, repeater.twins
        self.tensors = [t for t in tensors_among(arguments) if has_values(t) and t.numel()]
        self.floats = list(filter(is_float, self.tensors))
        for tensor in self.tensors:
            self.operands.note_use(tensor, writes=False)
        self.sources = self.operands.read_all(self.tensors)
        self.exact = [t for t in self.floats if self.operands.memory_of(t).twin is None]
        # Integers have no twins, and must not be written twice.
        self.integers = Copies([t for t in self.tensors if not is_float(t)])
        self.before = self.checksums()

    def wide(self, tensor: Tensor) -> Tensor:
        if not has_values(tensor) or tensor.is_complex():
            raise NoWideCopy("is given a tensor whose memory cannot be followed")
        if not is_float(tensor) or not tensor.numel():
            return self.integers.of(tensor)
        twin: Tensor = self.operands.widen(tensor.detach(), written=True)
        return twin

    def checksums(self) -> list[list[list[int]]]:
        """For each tensor: those of its real values, and of its twin."""
        found: list[list[list[int]]] = [[] for _ in self.tensors]
        with self.twins.readback.batch():
            for tensor, own in zip(self.tensors, found, strict=True):
                for each in (tensor, tensor if tensor.is_complex() else self.wide(tensor)):
                    blocks = blocks_between(*byte_range(each))
                    sums = checksums(each, blocks, each.untyped_storage().nbytes())
                    self.twins.readback.ask(sums, own.append)
        return found

    def written(self) -> list[Tensor]:
        """Rounding may lose a change that the twin keeps, so either counts."""
        now = self.checksums()
        return [t for t, a, b in zip(self.tensors, self.before, now, strict=True) if a != b]

    def follow_twins(self, written: list[Tensor]) -> Sources:
        """If the copy chose other indices, the real run takes those and all other results."""
        pairs = [(tensor.detach(), self.wide(tensor)) for tensor in written]
        count = sum(int((real != twin).sum()) for real, twin in pairs if not is_float(real))
        for real, twin in pairs if count else ():
            real.data.copy_(twin)
        return (
            self.operands.observer.event("near-tie", self.name, count=count) if count else NOTHING
        )

    def lose_twins(self, written: list[Tensor], reason: str) -> Sources:
        sources = NOTHING
        for tensor in filter(is_float, written):
            self.twins.retake(tensor, self.operands.memory_of(tensor), *byte_range(tensor))
            sources |= self.operands.lose(f"the Triton kernel {self.name}", tensor.dtype, reason)
        return sources

    def finish(self, written: list[Tensor]) -> None:
        self.repeater.note_writes(self.name, self.tensors, written, self.sources)
        self.drop_unused_twins(written)

    def drop_unused_twins(self, written: list[Tensor]) -> None:
        changed = set(map(storage_key, written))
        for tensor in self.exact:
            if storage_key(tensor) not in changed:
                self.operands.memory_of(tensor).twin = None


class TritonWatch:
    def __init__(self, mode: TwinMode) -> None:
        self.mode, self.repeater, self.observer = mode, mode.repeater, mode.operands.observer
        self.wide_kernels: dict[Any, WideKernel] = {}  # by the kernel's function

    def is_followed(self) -> bool:
        is_on = is_mode_on(self.mode) and is_mode_enabled() and not self.mode.is_over
        return is_on and not self.mode.operands.inside.form

    def run(self, original: Any, kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("warmup") or not is_mode_on(self.mode) or not is_mode_enabled():
            return original(kernel, *args, **kwargs)
        is_followed = self.is_followed()
        with unobserved():
            if not is_followed:
                return original(kernel, *args, **kwargs)
            launch = Launch(self.repeater, kernel.fn.__name__, (args, kwargs))
            source = source_of(kernel.fn)
            may_branch = source.may_branch_on(tensor.dtype for tensor in launch.floats)
            inputs = Copies(launch.tensors) if may_branch else None
            result = original(kernel, *args, **kwargs)
            self.repeat(original, kernel, launch, inputs)
            return result

    def repeat(self, run: Any, kernel: Any, launch: Launch, inputs: Copies | None) -> None:
        """With `inputs`, the copy may take another branch, so it is no more than a wide form."""
        try:
            if kernel.fn not in self.wide_kernels:
                self.wide_kernels[kernel.fn] = WideKernel(kernel)
            wide = self.wide_kernels[kernel.fn]
            wide.launch(run, *map_tensors(launch.wide, launch.arguments))
        except Exception as error:  # Triton raises many kinds
            if is_out_of_memory(error):
                raise
            written = launch.written()
            launch.sources |= launch.lose_twins(written, reason_for(error))
            return launch.finish(written)
        written = launch.written()

        def run_on_real_inputs(widen: Widen) -> list[Tensor]:
            assert inputs is not None
            copies = inputs.widened(widen)
            wide.launch(run, *map_tensors(copies.of, launch.arguments))
            return list(map(copies.of, written))

        choices = launch.follow_twins(written)
        if inputs is not None and not choices:
            self.repeater.form_checks.hold(
                launch.name, launch.floats, written, run_on_real_inputs
            )()
        launch.sources |= choices | self.note_constants(kernel, launch)
        if wide.draws:
            launch.sources |= self.observer.event("random", launch.name)
        launch.finish(written)

    def note_constants(self, kernel: Any, launch: Launch) -> Sources:
        """Its caller may have multiplied an argument by one."""
        args, kwargs = launch.arguments
        caller = users_code(sys._getframe())
        numbers = (*source_of(kernel.fn).numbers, *args, *kwargs.values())
        sources = NOTHING
        for number in short_constants((*numbers, *(caller.co_consts if caller else ()))):
            what = f"the constant {number} of the Triton kernel {launch.name}"
            event = self.observer.event_like("constant", what, "float32", number)
            event.count, event.stack = 1, self.observer.graph.here()[0]
            sources |= {event.node}
        return sources

    def time_a_configuration(self, original: Any, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Twins would change the times, and so what the user's autotuner chooses and saves.

        The twins stay as they were. If the trials spoil an input, the real run is seen to be wrong.
        """
        if not self.is_followed():
            return original(tuner, *args, **kwargs)
        with unobserved():
            launch = Launch(self.repeater, "", (args, kwargs))
            try:
                return original(tuner, *args, **kwargs)
            finally:
                written = launch.written()
                launch.drop_unused_twins(written)
                for tensor in filter(is_float, written):
                    launch.twins.note_written(tensor, launch.operands.memory_of(tensor))


def watch_triton(mode: TwinMode, cleanup: ExitStack) -> None:
    if find_spec("triton") is not None:  # the script may import it only at its first launch
        watch, wrap = TritonWatch(mode), partial(wrap_attribute, cleanup)
        for launcher in launchers():
            wrap(launcher, "run", watch.run)
        wrap(*autotuner(), watch.time_a_configuration)
