"""Recognises clipping in any code: gradients are scaled after a norm of them has been taken."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from shardiff.compat import in_backward
from shardiff.format.schema import Sources
from shardiff.record.observer import Clipping, Observer
from shardiff.shadow.operators import Use
from shardiff.tensors import has_values, tensors_in

Factors = list[tuple[Tensor | float, int]]  # each with its exponent


@dataclass
class Scaled:
    """One storage. Gradients may be views of it, so its factors are by their offsets."""

    unclipped: Sources  # its sources before the first factor
    factors: dict[int, Factors] = field(default_factory=dict)


class ClipWatch:
    def __init__(self, observer: Observer) -> None:
        self.observer = observer
        self.has_norm = False
        self.scaled: WeakKeyDictionary[torch.UntypedStorage, Scaled] = WeakKeyDictionary()

    def note(self, use: Use) -> None:
        """Call before the operator's results get their nodes."""
        rule = use.operator.rule
        if in_backward():
            self.has_norm = False
            self.scaled.clear()
        elif rule.is_norm and not self.observer.running and not self.has_norm:
            self.has_norm = not self.observer.graph.gradients.isdisjoint(
                use.sources.union(*use.by_position.values())
            )
        if self.has_norm and rule.scales_by:
            self.note_scaling(use)
        elif self.scaled and rule.is_cast:
            originals = tensors_in(use.named.get("src", use.named.get("self")))
            for original, copy in zip(originals, use.float_results(), strict=False):
                if has_values(original) and original.untyped_storage() in self.scaled:
                    self.hand_on(original, copy, [])

    def note_scaling(self, use: Use) -> None:
        scaled, factor = use.named["self"], use.wide_named.get("other", use.named.get("scalar"))
        is_reversed = isinstance(factor, Tensor) and factor.numel() > 1 and not use.targets
        if is_reversed and use.operator.rule.scales_by == 1:
            scaled, factor = use.named["other"], use.wide_named["self"]
        if isinstance(factor, Tensor) and factor.numel() == 1:
            factor = factor.detach().clone()  # reading it now would be another wait for the device
        elif not isinstance(factor, float):
            return
        results = use.targets or tensors_in(use.results)
        for original, result in zip(tensors_in(scaled), results, strict=False):
            self.hand_on(original, result, [(factor, use.operator.rule.scales_by)])

    def hand_on(self, original: Tensor, result: Tensor, more: Factors) -> None:
        if not has_values(original) or not has_values(result):
            return
        earlier = self.scaled.get(original.untyped_storage())
        unclipped = self.observer.sources(original) if earlier is None else earlier.unclipped
        factors = self.factors_on(original) + more
        scaled = self.scaled.setdefault(result.untyped_storage(), Scaled(unclipped))
        scaled.factors[int(result.storage_offset())] = factors

    def factors_on(self, tensor: Tensor) -> Factors:
        scaled = self.scaled.get(tensor.untyped_storage())
        return [] if scaled is None else scaled.factors.get(int(tensor.storage_offset()), [])

    def clipping_of(self, gradient: Tensor) -> Clipping:
        scaled = self.scaled.get(gradient.untyped_storage())
        if scaled is None:
            return Clipping()
        factors = self.factors_on(gradient) or scaled.factors.get(0, [])
        numbers = ((float(factor), exponent) for factor, exponent in factors)
        product = math.prod(number**exponent for number, exponent in numbers if number != 0)
        in_python = any(isinstance(factor, float) for factor, _ in factors)
        return Clipping(product if math.isfinite(product) else 1, scaled.unclipped, in_python)
