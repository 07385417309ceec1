"""The queries, keys and values of attention, and which keys each query saw.

They lie between two modules, where no hook sees them. The binary needs them to tell a wrong mask
from wrong positions or heads.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardiff.compat import in_backward, unobserved
from shardiff.frameworks.dtensor import local_part
from shardiff.record.attention_math import Attention
from shardiff.record.module_calls import CallRecorder
from shardiff.tensors import has_values

ATTENTION_BYTES = 256 << 20  # on a rank. A fault in attention nearly always shows in layer 0.


def sdpa_arguments(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    **_: Any,
) -> list[Attention]:
    """From a call of scaled_dot_product_attention. Nothing, if its tensors are of another kind."""
    tensors = [local_part(t) for t in (query, key, value, attn_mask) if t is not None]
    q, k, v, *mask = tensors
    if not all(map(has_values, tensors)) or not q.dim() == k.dim() == v.dim() == 4:
        return []
    if k.shape[:3] != v.shape[:3] or len(q) != len(k) or not k.numel() or q.shape[1] % k.shape[1]:
        return []
    # A CausalBias has no values, and a DTensor's mask may be for more tokens than this rank has.
    extents = zip(reversed(mask[0].shape if mask else ()), (k.shape[2], q.shape[2]), strict=False)
    if any(extent not in (1, tokens) for extent, tokens in extents):
        return []
    return [Attention(q, k, v, scale, mask[0] if mask else None, is_causal)]


def distinct_heads(k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Grouped-query attention is often given each head of keys several times in a row."""
    heads = k.shape[1]
    for copies in range(heads, 1, -1):
        if heads % copies == 0 and all(
            torch.equal(t[:, copy::copies], t[:, ::copies])
            for copy in range(1, copies)
            for t in (k, v)
        ):
            return k[:, ::copies], v[:, ::copies]
    return k, v


def visible_runs(attention: Attention) -> Tensor:
    """Rows of sequence, head, query, first key and end. A sequence or head of -1 is every one."""
    parts = []
    for run in attention.runs():
        visible = attention.visible(run)
        edges = F.pad(visible.to(torch.int8), (1, 1)).diff().nonzero()
        runs = torch.cat([edges[::2], edges[1::2, 3:]], 1)
        runs[:, 2] += run.start
        for dim in (0, 1):
            runs[:, dim] -= int(visible.shape[dim] == 1)
        parts.append(runs.to("cpu", torch.int32))
    return torch.cat(parts)


class AttentionRecorder:
    def __init__(self, calls: CallRecorder) -> None:
        self.calls = calls
        self.entries: list[dict[str, Any]] = []
        self.tensors: dict[str, Tensor] = {}
        self.room = ATTENTION_BYTES

    def note(self, find: Callable[[], Iterable[Attention]]) -> None:
        """`find` gives one attention, or one for each of the sequences that are packed."""
        call = self.calls.innermost()
        if call is None or in_backward() or self.room <= 0:
            return
        with unobserved():
            for sequence, attention in enumerate(find()):
                if attention.q.numel() and attention.k.numel():
                    self.add(attention, call, sequence)

    def add(self, attention: Attention, call: int, sequence: int) -> None:
        k, v = distinct_heads(attention.k, attention.v)
        operands = {"q": attention.q, "k": k, "v": v}
        self.room -= 4 * sum(t.numel() for t in operands.values())
        if self.room <= 0:
            return
        kept = {
            name: t.to("cpu", torch.float32, copy=True, memory_format=torch.contiguous_format)
            for name, t in operands.items()
        }
        kept["visible"] = visible_runs(attention)
        self.room -= kept["visible"].nbytes
        if self.room <= 0:
            return
        self.tensors |= {f"/attention/{len(self.entries)}/{name}": t for name, t in kept.items()}
        self.entries.append(
            {
                "call": call,
                "step": self.calls.observer.step,
                "after": len(self.calls.values),
                "sequence": sequence,
                "scale": float(attention.factor),
            }
        )

    def contents(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        return {"attentions": self.entries}, self.tensors
