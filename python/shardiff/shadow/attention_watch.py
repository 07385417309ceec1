"""Notices attention among the operators: a fused kernel, or a softmax between two products."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from shardiff.compat import in_backward
from shardiff.record.attention import sdpa_arguments
from shardiff.record.attention_math import HIDING_BIAS, Attention
from shardiff.record.observer import Observer
from shardiff.shadow.operators import Operator
from shardiff.shadow.references.attention import SDPA, sdpa, sequences
from shardiff.shadow.wide_forms import WIDE_FORMS, NoWideForm

CUDA_KERNELS = {f"{SDPA}{kernel}_attention" for kernel in ("flash", "efficient", "cudnn")}
SAMPLED_QUERIES = 4


def fused_attentions(name: str, wide: dict[str, Any]) -> Iterator[Attention]:
    with suppress(NoWideForm):
        if name in CUDA_KERNELS:
            yield sdpa(wide)
        elif name.startswith(SDPA):
            yield from sdpa_arguments(**wide)
        elif "softmax_scale" in wide:
            yield from (attention for attention, _, _ in sequences(wide))


def fitted_scale(q: Tensor, k: Tensor, scores: Tensor) -> float:
    """The factor that makes the scores from the products, or 0 if there is more to it."""
    last = slice(-SAMPLED_QUERIES, None)
    visible = scores[:, :, last] > HIDING_BIAS
    products, seen = (q[:, :, last] @ k.mT)[visible], scores[:, :, last][visible]
    scale = products.dot(seen) / products.dot(products)
    return float(scale) if (seen - scale * products).norm() < 1e-9 * seen.norm() else 0


def plain_attention(q: Tensor, keys: Tensor, scores: Tensor, v: Tensor) -> list[Attention]:
    """`keys` are transposed, and the products have one dimension for sequences and heads."""
    leading = (len(scores), -1) if scores.dim() > 3 and len(q) % len(scores) == 0 else (1, -1)
    scores = scores.reshape(len(q), q.shape[1], -1)
    q, k, scores, v = (torch.unflatten(t, 0, leading) for t in (q, keys.mT, scores, v))
    return [Attention(q, k, v, fitted_scale(q, k, scores), bias=scores)]


class AttentionWatch:
    def __init__(self, observer: Observer) -> None:
        self.observer = observer
        self.factors: tuple[Tensor, Tensor] | None = None  # of the latest product
        self.scores: Tensor | None = None  # what a softmax was then given

    def note(self, operator: Operator, wide: dict[str, Any]) -> None:
        """Takes the twins of the arguments that an operator was given."""
        name = operator.name
        if not self.observer.running or in_backward():
            self.factors = self.scores = None
        elif operator.rule.batched_factors:
            self.note_product(*(wide[operand] for operand in operator.rule.batched_factors))
        elif operator.rule.is_softmax and self.factors is not None:
            (batch, queries, _), keys = self.factors[0].shape, self.factors[1].shape[2]
            scores = wide["self"]
            is_last = wide["dim"] in (-1, scores.dim() - 1) and scores.shape[-1:] == (keys,)
            self.scores = scores if is_last and scores.numel() == batch * queries * keys else None
        elif (form := WIDE_FORMS.get(name)) is not None and (find := form.attentions) is not None:
            given = [wide.get(each, operator.defaults.get(each)) for each in operator.arguments]
            self.observer.note_attention(lambda: (attention for attention, _ in find(*given)))
        elif name.startswith((SDPA, "flash_attn")) and "backward" not in name:
            self.observer.note_attention(lambda: fused_attentions(name, operator.defaults | wide))

    def note_product(self, left: Tensor, right: Tensor) -> None:
        factors, scores = self.factors, self.scores
        self.factors = (left, right) if left.dtype == torch.float64 and left.numel() else None
        self.scores = None
        if factors is None or scores is None or self.factors is None:
            return
        if left.shape == (*factors[0].shape[:2], factors[1].shape[2]):
            self.observer.note_attention(lambda: plain_attention(*factors, scores, right))
            self.factors = None
