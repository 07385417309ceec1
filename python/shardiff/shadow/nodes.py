"""Each result of an operator as a node of the graph, with the sums of its twin."""

from __future__ import annotations

from collections import deque

from torch import Tensor

from shardiff.compat import in_backward
from shardiff.format.schema import Kind, Phase, Sources
from shardiff.record.graph import Position
from shardiff.shadow.operands import Operands
from shardiff.shadow.operators import Use
from shardiff.shadow.parking import is_oversized
from shardiff.shadow.twins import NOTHING, covers_storage
from shardiff.tensors import dtype_name, has_values, is_float, tensors_in


class OperatorNodes:
    def __init__(self, operands: Operands) -> None:
        self.operands, self.graph = operands, operands.observer.graph
        # The latest ones' nodes and dimensions. A backward pass makes two before it views either.
        self.products: deque[tuple[int, int]] = deque(maxlen=2)

    def add(self, name: str, tensor: Tensor, inputs: Sources, at: Position | None = None) -> int:
        """A write to a part of a storage stands for the earlier writes to the rest too."""
        memory, at = self.operands.memory_of(tensor), at or self.graph.here()
        inputs = inputs if covers_storage(tensor) else inputs | memory.sources
        node = self.graph.add(Kind.OPERATOR, name, inputs, at)
        memory.sources, memory.marked_slice = frozenset([node]), None
        memory.step_written, memory.last_write = self.graph.step, node
        self.operands.streams.note_written(tensor, node)
        # An optimizer's operators are as large as the model, and mostly share one line.
        if at[2] is not Phase.UPDATE or tensor.requires_grad:
            self.summarise(node, tensor)
        return node

    def summarise(self, node: int, tensor: Tensor) -> None:
        memory = self.operands.memory_of(tensor)
        if memory.pages is not None:
            return
        if is_oversized(tensor) and memory.twin is not None and memory.twin.is_cpu:
            return self.graph.summarise(node, self.operands.twins.wherever(tensor))
        twin = self.operands.twins.view(tensor, memory) if is_float(tensor) else None
        self.graph.summarise(node, tensor.detach() if twin is None else twin)
        is_scoring = self.operands.observer.is_scoring and not self.graph.step
        if twin is not None and is_scoring and self.graph.phase is Phase.FORWARD:
            self.graph.note_error(node, tensor.detach(), twin)

    def add_results(self, use: Use) -> None:
        operator, at = use.operator, self.graph.here()
        for name in operator.written:
            for position, tensor in enumerate(tensors_in(use.named.get(name))):
                if has_values(tensor):
                    inputs = use.sources | use.by_position.get(position, NOTHING)
                    self.add(operator.name, tensor, inputs, at)
        new = set(map(id, use.new_tensors()))
        for position, result in enumerate(use.results):
            inputs = use.sources | use.by_position.get(position, NOTHING)
            for tensor in tensors_in(result):
                if id(tensor) in new:
                    self.operands.streams.note_new(tensor)
                    events = self.operands.memory_of(tensor).sources
                    node = self.add(operator.name, tensor, inputs | events, at)
                    if operator.rule.is_product:
                        self.products.append((node, tensor.dim()))
        if operator.rule.is_product and self.graph.step == 0:
            self.note_gemm(use, at)

    def note_gemm(self, use: Use, at: Position) -> None:
        """Not a recomputation's, which repeats one of the forward pass."""
        *bias, a, b = use.inputs
        if (
            not is_float(a)
            or not a.numel() * b.numel()
            or (in_backward() and at[2] is Phase.FORWARD)
        ):
            return
        is_by_columns = (t.stride(-2) == 1 and t.stride(-1) != 1 for t in (a, b))
        self.operands.observer.gemms.append(
            {"call": at[1], "backward": in_backward(), "dtype": dtype_name(a.dtype)}
            | {"m": a.shape[-2], "n": b.shape[-1], "k": a.shape[-1], "batch": a.shape[:-2].numel()}
            | {"transposes": "".join("NT"[each] for each in is_by_columns)}
            | {"bias": any(each.dim() == 1 for each in bias)}
        )

    def note_view(self, view: Tensor) -> None:
        """Sums a product again, in the shape that the program sees.

        With heads merged into the batch, a rank's share would be no block of the whole.
        """
        if not self.products or not has_values(view) or not covers_storage(view):
            return
        memory = self.operands.twins.find(view)
        for node, dimensions in list(self.products):
            if memory is not None and memory.sources == {node} and view.dim() > dimensions:
                self.products.remove((node, dimensions))
                self.summarise(node, view)
