"""Wide forms of SDPA's fused kernels, and of flash-attn's registered operators."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from shardiff.record.attention_math import Attention
from shardiff.shadow.wide_forms import NoWideForm, register

SDPA = "aten::_scaled_dot_product_"
EFFICIENT_ALIGNMENT = 32  # of the log-sum-exp's length
# Paged caches, appended keys, fp8 scales and the like.
UNSUPPORTED = (
    "block_table", "leftpad_k", "seqused_q", "seqused_k", "sequed_q", "sequed_k", "k_new", "qv",
    "page_table", "kv_batch_idx", "rotary_cos", "q_descale", "k_descale", "v_descale", "out_",
)  # fmt: skip


def require_support(named: dict[str, Any]) -> None:
    if any(named.get(name) is not None for name in UNSUPPORTED) or named.get("attention_chunk"):
        raise NoWideForm


def sdpa(named: dict[str, Any]) -> Attention:
    require_support(named)
    bias = named.get("attn_bias")
    return Attention(
        named["query"],
        named["key"],
        named["value"],
        named["scale"],
        bias=bias if bias is not None and bias.numel() else None,
        causal=named["is_causal"],
        bottom_right="attn_bias" not in named,  # the flash kernel
    )


@register(SDPA + "flash_attention")
def flash(**named: Any) -> tuple[Tensor, Tensor]:
    out, lse = sdpa(named).forward()
    return out, lse.nan_to_num(neginf=math.inf, posinf=math.inf)


@register(SDPA + "efficient_attention")
def efficient(**named: Any) -> tuple[Tensor, Tensor]:
    out, lse = sdpa(named).forward()
    padded = F.pad(lse, (0, -lse.shape[-1] % EFFICIENT_ALIGNMENT), value=math.inf)
    return out, padded if named["compute_log_sumexp"] else padded[..., :0]


@register(SDPA + "cudnn_attention")
def cudnn(**named: Any) -> tuple[Tensor, Tensor]:
    out, lse = sdpa(named).forward()
    return out, lse[..., None]


@register(SDPA + "fused_attention_overrideable")
def of_another_device(**named: Any) -> tuple[Tensor, Tensor]:
    return sdpa(named).forward()


@register(*(f"{SDPA}{kernel}_attention_backward" for kernel in ("flash", "efficient", "cudnn")))
@register(SDPA + "fused_attention_overrideable_backward")
def sdpa_backward(out: Tensor, logsumexp: Tensor, **named: Any) -> list[Tensor]:
    lse = logsumexp.flatten(2)[..., : out.shape[2]]
    dout = named["grad_out" if "grad_out" in named else "grad_out_"]
    with_bias = "grad_input_mask" in named and named["grad_input_mask"][3]
    return sdpa(named).backward(dout, out, lse, with_bias)


def sequences(named: dict[str, Any]) -> Iterator[tuple[Attention, Any, Any]]:
    """flash-attn has tokens before heads, and may pack sequences end to end with no batch.

    Gives the attention of each, with the indices that cut its queries and its keys out.
    """
    require_support(named)
    cuts: list[tuple[Any, Any]] = [(slice(None), slice(None))]
    if named.get("cu_seqlens_q") is not None:
        q_ends, k_ends = named["cu_seqlens_q"].tolist(), named["cu_seqlens_k"].tolist()
        cuts = [
            ((None, slice(*q_ends[n : n + 2])), (None, slice(*k_ends[n : n + 2])))
            for n in range(len(q_ends) - 1)
        ]
    slopes = named.get("alibi_slopes")
    for number, (queries, keys) in enumerate(cuts):
        has_own_slopes = slopes is not None and slopes.dim() == 2 and isinstance(queries, tuple)
        attention = Attention(
            named["q"][queries].transpose(1, 2),
            named["k"][keys].transpose(1, 2),
            named["v"][keys].transpose(1, 2),
            scale=named["softmax_scale"],
            causal=named.get("causal", named.get("is_causal", False)),
            bottom_right=True,
            window=(named.get("window_size_left", -1), named.get("window_size_right", -1)),
            softcap=named.get("softcap") or 0,
            alibi=slopes[number] if slopes is not None and has_own_slopes else slopes,
        )
        yield attention, queries, keys


def flash_attn(named: dict[str, Any], unseeing: float) -> tuple[Tensor, Tensor]:
    """`unseeing` is the log-sum-exp of a query that sees no key."""
    out = named["q"].new_zeros(*named["q"].shape[:-1], named["v"].shape[-1])
    lse = out.new_zeros(out.shape[:-1])
    for attention, queries, _ in sequences(named):
        out[queries], lse[queries] = (t.transpose(1, 2) for t in attention.forward())
    return out, lse.mT.where(lse.mT > -math.inf, unseeing)


@register("flash_attn::_flash_attn_forward", "flash_attn::_flash_attn_varlen_forward")
def flash_attn_2(**named: Any) -> tuple[Tensor, Tensor]:
    return flash_attn(named, math.inf)


@register("flash_attn_3::_flash_attn_forward")
def flash_attn_3(**named: Any) -> tuple[Tensor, Tensor]:
    if "softmax_scale" not in named:  # some projects register a wrapper of their own by this name
        raise NoWideForm
    return flash_attn(named, -math.inf)


@register(
    "flash_attn::_flash_attn_backward",
    "flash_attn::_flash_attn_varlen_backward",
    "flash_attn_3::_flash_attn_backward",
)
def flash_attn_backward(dout: Tensor, out: Tensor, softmax_lse: Tensor, **named: Any) -> None:
    """Writes dq, dk and dv. The kernel's own result is scratch, and needs no twin."""
    for attention, queries, keys in sequences(named):
        given = (t[queries].transpose(1, 2) for t in (dout, out, softmax_lse.mT))
        gradients = attention.backward(*given)  # type: ignore[arg-type]
        for name, cut, gradient in zip(
            ("dq", "dk", "dv"), (queries, keys, keys), gradients, strict=True
        ):
            if named[name] is not None:
                named[name][cut] = gradient.transpose(1, 2)
