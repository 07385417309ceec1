"""Wide forms of the kernels under SDPA, which nested tensors, varlen_attn and xFormers call."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardiff.record.attention_math import Attention
from shardiff.shadow.references import attention as dense
from shardiff.shadow.wide_forms import NoWideForm, register

FROM_BOTTOM_RIGHT = 2  # of the efficient kernel's custom_mask_type. 1 is causal from the top left


def as_flash_attn(named: dict[str, Any]) -> dict[str, Any]:
    """The same arguments, as flash-attn calls them."""
    is_packed = named["cum_seq_q"] is not None and named["query"].dim() == 3
    left, right = (named.get(f"window_size_{side}") for side in ("left", "right"))
    return {name: value for name, value in named.items() if name != "out"} | {
        "q": named["query"],
        "k": named["key"],
        "v": named["value"],
        "softmax_scale": named["scale"],
        "cu_seqlens_q": named["cum_seq_q"] if is_packed else None,
        "cu_seqlens_k": named["cum_seq_k"],
        "window_size_left": -1 if left is None else left,
        "window_size_right": -1 if right is None else right,
    }


@register("aten::_flash_attention_forward")
def flash(**named: Any) -> tuple[Tensor, Tensor]:
    return dense.flash_attn(as_flash_attn(named), math.inf)


@register("aten::_flash_attention_forward_no_dropout_inplace")
def flash_into(out: Tensor, **named: Any) -> Tensor:
    result, lse = flash(**named)
    out.copy_(result)
    return lse


@register("aten::_flash_attention_backward")
def flash_backward(grad_out: Tensor, out: Tensor, logsumexp: Tensor, **named: Any) -> list[Tensor]:
    own = as_flash_attn(named)
    gradients = {f"d{name}": torch.zeros_like(own[name]) for name in "qkv"}
    dense.flash_attn_backward(grad_out, out, logsumexp, **own, **gradients)
    return list(gradients.values())


def as_packed_cudnn(named: dict[str, Any]) -> dict[str, Any]:
    bias, (queries, keys) = named["attn_bias"], (named[f"cum_seq_{side}"] for side in "qk")
    # Its causal mask begins at the first key, and flash-attn's ends at the last.
    if (bias is not None and bias.numel()) or (named["is_causal"] and not queries.equal(keys)):
        raise NoWideForm
    return named


@register("aten::_cudnn_attention_forward")
def cudnn(**named: Any) -> tuple[Tensor, Tensor]:
    return flash(**as_packed_cudnn(named)) if named["query"].dim() == 3 else dense.cudnn(**named)


@register("aten::_cudnn_attention_backward")
def cudnn_backward(**named: Any) -> list[Tensor]:
    if named["query"].dim() == 3:
        return flash_backward(**as_packed_cudnn(named))
    return dense.sdpa_backward(**named)


def efficient_sequences(named: dict[str, Any]) -> Iterator[tuple[Attention, slice, slice]]:
    """Tensors are [batch, tokens, heads, features]. Packed sequences share one row of the batch."""
    cuts = [(slice(None), slice(None))]
    if named["cu_seqlens_q"] is not None:
        if named["bias"] is not None or named.get("seqlen_k") is not None:
            raise NoWideForm
        ends = (pairwise(named[f"cu_seqlens_{side}"].tolist()) for side in "qk")
        cuts = [(slice(*queries), slice(*keys)) for queries, keys in zip(*ends, strict=True)]
    for queries, keys in cuts:
        attention = Attention(
            named["query"][:, queries].transpose(1, 2),
            named["key"][:, keys].transpose(1, 2),
            named["value"][:, keys].transpose(1, 2),
            named["scale"],
            named["bias"],
            causal=named["custom_mask_type"] > 0,
            bottom_right=named["custom_mask_type"] == FROM_BOTTOM_RIGHT,
            window=((named["window_size"] or 0) - 1, -1),
        )
        yield attention, queries, keys


@register("aten::_efficient_attention_forward")
def efficient(**named: Any) -> tuple[Tensor, Tensor]:
    query = named["query"]
    out, totals = query.new_zeros(*query.shape[:3], named["value"].shape[-1]), []
    length = query.shape[1] if named["cu_seqlens_q"] is None else named["max_seqlen_q"]
    length += -length % dense.EFFICIENT_ALIGNMENT
    for attention, queries, _ in efficient_sequences(named):
        part, lse = attention.forward()
        out[:, queries] = part.transpose(1, 2)
        totals.append(F.pad(lse, (0, length - lse.shape[-1]), value=math.inf))
    return out, torch.cat(totals)[..., : length * named["compute_log_sumexp"]]


@register("aten::_efficient_attention_backward")
def efficient_backward(
    grad_out_: Tensor, out: Tensor, logsumexp: Tensor, **named: Any
) -> list[Tensor]:
    gradients = [torch.zeros_like(named[name]) for name in ("query", "key", "value")]
    for number, (attention, queries, keys) in enumerate(efficient_sequences(named)):
        lse = logsumexp if named["cu_seqlens_q"] is None else logsumexp[number : number + 1]
        dout, own = (t[:, queries].transpose(1, 2) for t in (grad_out_, out))
        parts = attention.backward(dout, own, lse[..., : own.shape[2]], named["bias_requires_grad"])
        for gradient, cut, part in zip(gradients, (queries, keys, keys), parts, strict=False):
            gradient[:, cut] = part.transpose(1, 2)
        gradients += parts[3:]
    return gradients
