"""Recognises clipping in any code: gradients are scaled after a norm of them has been taken."""

from __future__ import annotations

import math

from torch import Tensor

from shardiff.observer import Observer
from shardiff.shadow.operators import Use, tensors_in
from shardiff.tensors import has_values, in_backward

NORMS = {"aten::linalg_vector_norm", "aten::_foreach_norm", "aten::norm", "aten::dot"}
NORMS |= {"aten::sum", "aten::max", "aten::_foreach_powsum", "aten::linalg__powsum"}
EXPONENTS = {"aten::mul_": 1, "aten::_foreach_mul_": 1, "aten::div_": -1, "aten::_foreach_div_": -1}


class ClipWatch:
    def __init__(self, observer: Observer) -> None:
        self.observer = observer
        self.gradients: set[int] = set()  # the recorded values of backward passes
        self.has_norm = False
        # Each with its exponent. By storage and offset, since gradients may be views of one buffer.
        self.factors: dict[tuple[int, int], list[tuple[Tensor | float, int]]] = {}

    def note(self, use: Use) -> None:
        name = use.operator.name
        if in_backward():
            self.has_norm = False
            self.factors.clear()
        elif name in NORMS and not self.observer.running and not self.has_norm:
            self.has_norm = not self.gradients.isdisjoint(
                use.sources.union(*use.by_position.values())
            )
        if not self.has_norm or name not in EXPONENTS:
            return
        other = use.wide_named.get("other", use.wide_named.get("scalar"))
        if isinstance(other, Tensor) and other.numel() == 1:
            other = other.detach().clone()  # reading it now would be another wait for the device
        elif not isinstance(other, float):
            return
        for tensor in filter(has_values, tensors_in(use.named["self"])):
            self.factors.setdefault(self.key(tensor), []).append((other, EXPONENTS[name]))

    @staticmethod
    def key(tensor: Tensor) -> tuple[int, int]:
        return tensor.untyped_storage()._cdata, int(tensor.storage_offset())

    def factor_on(self, gradient: Tensor) -> float:
        storage, _ = self.key(gradient)
        factors = self.factors.get(self.key(gradient), self.factors.get((storage, 0), []))
        numbers = ((float(factor), exponent) for factor, exponent in factors)
        return math.prod(number**exponent for number, exponent in numbers if number != 0)
