"""Recognises clipping in any code: gradients are scaled after a norm of them has been taken."""

from __future__ import annotations

import math

from torch import Tensor

from shardiff.compat import in_backward, storage_key
from shardiff.format.schema import Sources
from shardiff.record.observer import Observer
from shardiff.shadow.operators import Use
from shardiff.tensors import has_values, tensors_in


class ClipWatch:
    def __init__(self, observer: Observer) -> None:
        self.observer = observer
        self.has_norm = False
        # Each with its exponent. By storage and offset, since gradients may be views of one buffer.
        self.factors: dict[tuple[int, int], list[tuple[Tensor | float, int]]] = {}
        self.unclipped: dict[int, Sources] = {}  # by storage, its sources before the first factor

    def note(self, use: Use) -> None:
        """Call before the operator's results get their nodes."""
        rule = use.operator.rule
        if in_backward():
            self.has_norm = False
            self.factors.clear()
            self.unclipped.clear()
        elif rule.is_norm and not self.observer.running and not self.has_norm:
            self.has_norm = not self.observer.graph.gradients.isdisjoint(
                use.sources.union(*use.by_position.values())
            )
        if not self.has_norm or not rule.scales_by:
            return
        other = use.wide_named.get("other", use.wide_named.get("scalar"))
        if isinstance(other, Tensor) and other.numel() == 1:
            other = other.detach().clone()  # reading it now would be another wait for the device
        elif not isinstance(other, float):
            return
        for tensor in filter(has_values, tensors_in(use.named["self"])):
            self.factors.setdefault(self.key(tensor), []).append((other, rule.scales_by))
            self.unclipped.setdefault(storage_key(tensor), self.observer.sources(tensor))

    @staticmethod
    def key(tensor: Tensor) -> tuple[int, int]:
        return storage_key(tensor), int(tensor.storage_offset())

    def factor_on(self, gradient: Tensor) -> float:
        storage, _ = self.key(gradient)
        factors = self.factors.get(self.key(gradient), self.factors.get((storage, 0), []))
        numbers = ((float(factor), exponent) for factor, exponent in factors)
        return math.prod(number**exponent for number, exponent in numbers if number != 0)
