"""Finds the tensors beside the model that a step changes, and that outlive it.

An *average* is an older tensor mixed with one parameter, element by element, as a moving average
or a target network is. *Carried* state is an older tensor that the step first uses, and then
changes, as a queue of negatives or a centre is. Whatever is made from a
gradient belongs to an optimizer, and shows in its updates. What is only added to is a log.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor

from shardiff.compat import in_backward
from shardiff.format.schema import Phase
from shardiff.record.observer import SEVERAL_PARAMETERS, KeptState
from shardiff.shadow.operands import Operands
from shardiff.shadow.operators import Use
from shardiff.tensors import has_values, tensors_in

Storage = torch.UntypedStorage


@dataclass(frozen=True)
class Lineage:
    """What a tensor was computed from, among tensors of its own size."""

    parameter: str | None = None
    older: ref[Storage] | None = None
    is_copy: bool = False  # of the parameter
    from_gradient: bool = False


@dataclass(frozen=True)
class Written:
    lineage: Lineage
    dtype: torch.dtype
    shape: torch.Size
    stride: tuple[int, ...]
    order: int


def view_of(storage: Storage, dtype: torch.dtype, *layout: Any) -> Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *layout)


class KeptStateWatch:
    def __init__(self, operands: Operands) -> None:
        self.twins, self.observer = operands.twins, operands.observer
        self.written: WeakKeyDictionary[Storage, dict[int, Written]] = WeakKeyDictionary()
        # Older tensors that the step has used. True for those that it broadcast, outside the model.
        self.used: dict[ref[Storage], bool] = {}
        self.changed: WeakKeyDictionary[Storage, tuple[torch.dtype, int]] = WeakKeyDictionary()

    def begin_step(self) -> None:
        self.written.clear()
        self.used.clear()
        self.changed.clear()

    def lineage_of(self, tensor: Tensor) -> Lineage:
        if (parameter := self.observer.parameter_at(tensor)) is not None:
            return Lineage(parameter, is_copy=True)
        storage = tensor.untyped_storage()
        views, offset = self.written.get(storage, {}), int(tensor.storage_offset())
        for first in (offset, 0):
            if first in views and offset + tensor.numel() <= first + views[first].shape.numel():
                return views[first].lineage
        memory = self.twins.memories.get(storage)
        if memory is None or memory.step_written < self.observer.step:
            older = ref(storage)
            hash(older)  # which it keeps once the storage has gone
            return Lineage(older=older)
        return Lineage(from_gradient=not self.observer.graph.gradients.isdisjoint(memory.sources))

    def before_nodes(self, use: Use) -> list[tuple[Tensor, Lineage, list[str]]]:
        """Each result with its lineage, and the parameters of which it has a copy broadcast."""
        if in_backward():
            return []
        operator, named = use.operator, use.named
        read = [tensors_in(v) for name, v in named.items() if name not in operator.overwritten]
        results = use.targets or [t for t in tensors_in(use.results) if has_values(t)]
        found = []
        for position, result in enumerate(results):
            if not has_values(result) or not result.is_floating_point():
                continue
            # A _foreach operator computes each result from the same position of its lists.
            inputs = [
                tensor
                for each in read
                for tensor in (each[position:][:1] if use.by_position else each)
                if has_values(tensor) and tensor.is_floating_point()
            ]
            found.append((result, *self.join(use, inputs, result)))
        return found

    def join(self, use: Use, inputs: list[Tensor], result: Tensor) -> tuple[Lineage, list[str]]:
        alike: list[Lineage] = []
        broadcast: list[str] = []
        is_outside = not self.observer.running
        is_forward = not is_outside or self.observer.graph.phase is Phase.FORWARD
        is_trained_on = torch.is_grad_enabled() and any(t.requires_grad for t in inputs)
        lineages = list(map(self.lineage_of, inputs))
        for tensor, lineage in zip(inputs, lineages, strict=True):
            if lineage.parameter is not None and is_outside and is_trained_on:
                self.observer.steps_with_penalty.add(self.observer.step)
            is_alike = tensor.numel() == result.numel()
            if is_alike:
                alike.append(lineage)
            elif lineage.parameter is not None and lineage.is_copy:
                broadcast += [lineage.parameter] * use.operator.rule.adds
            is_used = is_trained_on or (not is_alike and tensor.numel() > 1)
            if lineage.older is not None and is_forward and is_used and not use.targets:
                is_broadcast = is_outside and 1 < tensor.numel() < result.numel()
                self.used[lineage.older] = self.used.get(lineage.older, False) or is_broadcast
        parameters = {each.parameter for each in alike} - {None}
        if not alike and lineages and all(each.is_copy for each in lineages):
            parameters = {SEVERAL_PARAMETERS}  # as they are joined into a flat buffer
        lineage = Lineage(
            parameters.pop() if len(parameters) == 1 else None,
            next((each.older for each in alike if each.older is not None), None),
            len(alike) == 1 and alike[0].is_copy and use.operator.rule.is_cast,
            any(each.from_gradient for each in alike),
        )
        return lineage, broadcast

    def after_nodes(self, use: Use, found: list[tuple[Tensor, Lineage, list[str]]]) -> None:
        graph = self.observer.graph
        for result, lineage, broadcast in found:
            storage = result.untyped_storage()
            sources = self.twins.memories[storage].sources
            for parameter in broadcast:
                self.observer.note_broadcast(parameter, max(sources))
            # Data may be changed in place too, but before it is trained on.
            is_late = graph.phase is not Phase.FORWARD and not use.operator.overwritten
            is_change = use.targets and (is_late or not graph.results.isdisjoint(sources))
            if is_change and ref(storage) in self.used:
                self.changed.setdefault(storage, (result.dtype, len(graph)))
            if lineage != Lineage() or storage in self.written:
                layout = result.dtype, result.shape, result.stride()
                own = self.written.setdefault(storage, {})
                own[int(result.storage_offset())] = Written(lineage, *layout, len(graph))

    def is_from_gradients(self, storage: Storage) -> bool:
        return not self.observer.graph.gradients.isdisjoint(self.twins.memories[storage].sources)

    def is_from_results(self, storage: Storage) -> bool:
        return not self.observer.graph.results.isdisjoint(self.twins.memories[storage].sources)

    def ordered_states(self) -> Iterator[tuple[int, KeptState]]:
        for storage, views in list(self.written.items()):
            for offset, written in views.items() if storage in self.twins.memories else ():
                parameter, older = written.lineage.parameter, written.lineage.older
                if older is None or written.lineage.from_gradient or not storage.nbytes():
                    continue
                is_replaced = older() is None
                tensor = view_of(storage, written.dtype, offset, written.shape, written.stride)
                if parameter is not None and (is_replaced or older() is storage):
                    yield written.order, KeptState("average", parameter, tensor)
                elif is_replaced and self.used.get(older) and self.is_from_results(storage):
                    yield written.order, KeptState("carried", "", tensor)
        for storage, (dtype, order) in list(self.changed.items()):
            if storage in self.twins.memories and not self.is_from_gradients(storage):
                whole = view_of(storage, dtype, 0, (storage.nbytes() // dtype.itemsize,), (1,))
                yield order, KeptState("carried", "", whole)

    def states(self) -> list[KeptState]:
        """In the order in which they were written. Call with the modes off."""
        return [state for _, state in sorted(self.ordered_states(), key=lambda each: each[0])]
