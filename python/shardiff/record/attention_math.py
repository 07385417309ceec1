"""Attention in plain operators. Tensors are [batch, heads, tokens, features]."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

SCORES_AT_ONCE = 1 << 24  # a fused kernel is often used because all of them would not fit
HIDING_BIAS = -5e3  # masks add -1e4 or less


@dataclass
class Attention:
    q: Tensor
    k: Tensor
    v: Tensor
    scale: float | None = None
    bias: Tensor | None = None
    causal: bool = False
    bottom_right: bool = False  # the last query lines up with the last key, not the first ones
    window: tuple[int, int] = (-1, -1)  # keys that are seen to the left and right; -1 for all
    softcap: float = 0
    alibi: Tensor | None = None  # [heads] or [batch, heads]

    def __post_init__(self) -> None:
        self.groups = self.q.shape[1] // self.k.shape[1]
        self.k, self.v = (t.repeat_interleave(self.groups, 1) for t in (self.k, self.v))
        self.factor = 1 / math.sqrt(self.q.shape[-1]) if self.scale is None else self.scale

    def runs(self) -> Iterator[slice]:
        step = max(1, SCORES_AT_ONCE // max(1, math.prod(self.k.shape[:3])))
        return (slice(first, first + step) for first in range(0, self.q.shape[2], step))

    def ahead(self, run: slice) -> Tensor:
        """For some queries: how many tokens after them each key lies."""
        queries, keys = (torch.arange(t.shape[2], device=t.device) for t in (self.q, self.k))
        return keys - queries[run, None] - (len(keys) - len(queries)) * self.bottom_right

    def outside_window(self, run: slice) -> Tensor:
        ahead = self.ahead(run)
        left, right = self.window[0], 0 if self.causal else self.window[1]
        return (ahead > right) & (right >= 0) | (ahead < -left) & (left >= 0)

    def visible(self, run: slice) -> Tensor:
        """Which keys some queries see. The batch and the heads have extent 1 if all see alike."""
        visible = ~self.outside_window(run)[None, None]
        if self.bias is None:
            return visible
        bias = self.bias[(None,) * (4 - self.bias.dim())]
        bias = bias.expand(-1, -1, self.q.shape[2], -1)[:, :, run]
        visible = visible & (bias if bias.dtype == torch.bool else bias > HIDING_BIAS)
        return visible[:, :1] if (visible == visible[:, :1]).all() else visible

    def scores(self, run: slice) -> tuple[Tensor, Tensor | float]:
        """For some queries: the scores, and their slope on the scaled products."""
        scores = self.q[:, :, run] @ self.k.mT * self.factor
        slope: Tensor | float = 1.0
        if self.softcap > 0:
            capped = (scores / self.softcap).tanh()
            scores, slope = capped * self.softcap, 1 - capped.square()
        if self.bias is not None:
            scores = scores + self.bias.expand(*self.q.shape[:3], self.k.shape[2])[:, :, run]
        if self.alibi is not None:
            scores = scores - self.alibi[..., None, None] * self.ahead(run).abs()
        return scores.masked_fill(self.outside_window(run), -math.inf), slope

    def forward(self) -> tuple[Tensor, Tensor]:
        """The output, which is zero for a query that sees no key, and the log-sum-exp."""
        out = self.q.new_zeros(*self.q.shape[:3], self.v.shape[-1])
        lse = self.q.new_zeros(self.q.shape[:3])
        for run in self.runs():
            scores, _ = self.scores(run)
            lse[:, :, run] = scores.logsumexp(-1)
            out[:, :, run] = scores.softmax(-1).where(lse[:, :, run, None] > -math.inf, 0) @ self.v
        return out, lse

    def backward(
        self, dout: Tensor, out: Tensor, lse: Tensor, with_bias: bool = False
    ) -> list[Tensor]:
        """The gradients of q, k, v and perhaps the scores.

        Ring attention passes the output and log-sum-exp over all keys, so those are used as given.
        """
        dq, dk, dv = (torch.zeros_like(t) for t in (self.q, self.k, self.v))
        dscores = []
        for run in self.runs():
            scores, slope = self.scores(run)
            total, dy = lse[:, :, run, None], dout[:, :, run]
            p = (scores - total).exp().where(total.isfinite(), 0)
            ds = p * (dy @ self.v.mT - (dy * out[:, :, run]).sum(-1, keepdim=True))
            dscores += [ds] * with_bias
            ds = ds * slope * self.factor
            dq[:, :, run] = ds @ self.k
            dk += ds.mT @ self.q[:, :, run]
            dv += p.mT @ dy
        dk, dv = (torch.unflatten(t, 1, (-1, self.groups)).sum(2) for t in (dk, dv))
        return [dq, dk, dv, *([torch.cat(dscores, 2)] if with_bias else [])]
