"""Operators that are not PyTorch's own, and have no wide form."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from shardiff.compat import call_kernel
from shardiff.record.obstacles import is_out_of_memory
from shardiff.shadow.footprint import Footprint
from shardiff.shadow.nodes import OperatorNodes
from shardiff.shadow.operands import Operands
from shardiff.shadow.operators import Operator
from shardiff.shadow.repeat import run_wide
from shardiff.shadow.twins import NOTHING
from shardiff.tensors import has_values, is_float, tensors_in


class CustomOperators:
    def __init__(self, operands: Operands) -> None:
        self.operands, self.twins, self.observer = operands, operands.twins, operands.observer
        self.nodes = OperatorNodes(operands)

    def enter(self, mode: Any, func: Any, operator: Operator, args: Any, kwargs: Any) -> Any:
        """Runs a custom operator with the mode on. Given fp64, its kernel might read nonsense."""
        tensors = tensors_in([*args, *kwargs.values()])
        if not tensors or not all(has_values(tensor) for tensor in tensors):
            self.note_effects()
            return func(*args, **kwargs)
        named = operator.bind(args, kwargs)
        if "c10d" not in operator.name:
            self.note_reads(tensors)
        # An input that a raw kernel reads shows in no operator, so it is noted here.
        sources = NOTHING.union(*(m.sources for t in tensors if (m := self.twins.find(t))))
        device = next((t.device.type for t in tensors if not t.is_cpu), "cpu")
        outer, self.operands.writer = self.operands.writer, operator.name
        effects, footprint = self.count_effects(), Footprint(tensors)
        self.operands.footprints.append(footprint)
        try:
            with mode:
                result = call_kernel(func, device, args, kwargs)
            written = [named.get(name) for name in operator.written]
            for tensor in tensors_in([result, *written]):
                memory = self.twins.find(tensor) if has_values(tensor) else None
                if memory is not None and not memory.transfers and "c10d" not in operator.name:
                    self.operands.read(tensor)
                    self.nodes.add(operator.name, tensor, sources | memory.sources)
                elif memory is None and has_values(tensor) and is_float(tensor):
                    lost = self.operands.lose(operator.name, tensor.dtype)
                    self.twins.add(tensor)
                    self.nodes.add(operator.name, tensor, sources | lost)
        finally:
            self.operands.writer = outer
            self.operands.footprints.remove(footprint)
        is_pure = not operator.written and footprint.is_pure(tensors_in(result))
        if is_pure and effects == self.count_effects() and "c10d" not in operator.name:
            self.cross_check(func, operator, len(args), named, result)
        elif not is_pure:
            self.note_effects()
        return result

    def note_reads(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            self.operands.note_use(tensor, writes=False)

    def note_effects(self) -> None:
        """They are also those of the operators that this one is inside."""
        for footprint in self.operands.footprints:
            footprint.has_effects = True

    def count_effects(self) -> int:
        kinds = ("lost", "exported", "random")
        events = sum(event.count for event in self.observer.events if event.kind in kinds)
        return events + len(self.observer.graph.collectives)

    def cross_check(
        self, func: Any, operator: Operator, count: int, named: dict[str, Any], result: Any
    ) -> None:
        """A custom operator that is made of PyTorch's own, and only returns, can be given fp64.

        If it then differs in just a few elements, its narrow path mishandles those. They get the
        fp64 path's values, so that the real ones stand out. Where most differ, its fp64 path does
        something else, such as computing in fp32.
        """
        try:
            wide = run_wide(
                func, operator, count, self.operands.wide_arguments(operator, named, True)
            )
        except Exception as error:  # it may refuse fp64 in any way
            if is_out_of_memory(error):
                raise
            return
        for tensor, other in zip(tensors_in(result), tensors_in(wide), strict=False):
            if not is_float(tensor) or not has_values(tensor) or other.shape != tensor.shape:
                continue
            twin = self.operands.widen(tensor)
            differing = int(
                (~twin.isclose(other.to(twin), rtol=1e-12, atol=0, equal_nan=True)).sum()
            )
            if 0 < differing < int(twin.count_nonzero()) / 2:
                self.operands.widen(tensor, written=True).copy_(other)
