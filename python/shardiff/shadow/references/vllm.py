"""Wide forms of vLLM's C++ and CUDA kernels for a dense transformer.

They take their arguments in the order in which vLLM 0.32's Python passes them. A cache is only
indexed, so that it needs no whole twin.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardiff.record.attention_math import Attention
from shardiff.shadow.wide_forms import NoWideForm, register

form = partial(register, is_positional=True)
Attentions = Iterator[tuple[Attention, slice]]


def normed(x: Tensor, weight: Tensor | None, epsilon: float) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], weight, epsilon)


@form("_C::rms_norm")
def rms_norm(out: Tensor, x: Tensor, weight: Tensor | None, epsilon: float) -> None:
    out.copy_(normed(x, weight, epsilon))


@form("_C::fused_add_rms_norm")
def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor | None, epsilon: float) -> None:
    x.copy_(normed(residual.add_(x), weight, epsilon))


def gated(activation: Callable[[Tensor], Tensor], out: Tensor, x: Tensor) -> None:
    gate, up = x.chunk(2, -1)
    out.copy_(activation(gate) * up)


form("_C::silu_and_mul")(partial(gated, F.silu))
form("_C::gelu_and_mul")(partial(gated, F.gelu))
form("_C::gelu_tanh_and_mul")(partial(gated, partial(F.gelu, approximate="tanh")))


@form("_C::rotary_embedding")
def rotary_embedding(
    positions: Tensor, q: Tensor, k: Tensor | None, size: int, table: Tensor, *layout: Any
) -> None:
    rotates_halves, *others = layout
    if any(others):
        raise NoWideForm
    rows = table[positions.flatten()]
    width, (cos, sin) = rows.shape[-1], rows[:, None].chunk(2, -1)
    for each in (q,) if k is None else (q, k):
        x = each.view(len(rows), -1, size)[..., :width]
        left, right = x.chunk(2, -1) if rotates_halves else (x[..., ::2], x[..., 1::2])
        turned = right * cos + left * sin
        left.mul_(cos).sub_(right * sin)
        right.copy_(turned)


def in_cache(blocks: Tensor, places: Tensor, heads_first: bool) -> tuple[Any, ...]:
    """An index that gives [tokens, heads, features]."""
    return (blocks, slice(None), places) if heads_first else (blocks, places)


def store(heads_first: bool, k: Tensor, v: Tensor, keys: Any, values: Any, *rest: Any) -> None:
    slots = rest[0].flatten()
    if any(isinstance(each, str) and each.startswith("fp8") for each in rest):
        raise NoWideForm
    tokens, size = (slots >= 0).nonzero()[:, 0], keys.shape[1 + heads_first]
    index = in_cache(slots[tokens] // size, slots[tokens] % size, heads_first)
    keys[index], values[index] = k[tokens], v[tokens]


form("_C_cache_ops::reshape_and_cache_flash", caches=(2, 3))(partial(store, False))
form("_C::cpu_attn_reshape_and_cache", caches=(2, 3), packs_caches=True)(partial(store, True))


def requests(
    operands: tuple[Any, ...],
    starts: Tensor,
    lengths: Tensor | None,
    table: Tensor | None,
    heads_first: bool = False,
    **how: Any,
) -> Attentions:
    """Each request's attention, with its rows among the queries."""
    if table is None or lengths is None:
        raise NoWideForm
    (q, *caches), ends = operands[:3], starts.tolist()
    size = caches[0].shape[1 + heads_first]
    for number, length in enumerate(lengths.tolist()):
        rows, at = slice(*ends[number : number + 2]), torch.arange(length, device=q.device)
        index = in_cache(table[number].long()[at // size], at % size, heads_first)
        own, k, v = (t.transpose(0, 1)[None] for t in (q[rows], *(c[index] for c in caches)))
        if own.numel():
            yield Attention(own, k, v, bottom_right=True, **how), rows


def attend(attentions: Attentions, q: Tensor, out: Tensor | None) -> list[Tensor]:
    out, totals = torch.zeros_like(q) if out is None else out, q.new_zeros(q.shape[1], len(q))
    for attention, rows in attentions:
        result, total = attention.forward()
        out[rows], totals[:, rows] = result[0].transpose(0, 1), total[0]
    return [out, totals]


def on_cpu(*given: Any) -> Attentions:
    starts, lengths, scale, causal, alibi, window, table, softcap, _, *others = given[4:]
    if any(isinstance(each, Tensor) or str(each).startswith("fp8") for each in others):
        raise NoWideForm
    reach = (window - 1, 0 if causal else window - 1) if window > 0 else (-1, -1)
    how = {"scale": scale, "causal": causal, "window": reach, "softcap": softcap, "alibi": alibi}
    return requests(given, starts, lengths, table, True, **how)


def flash_2(*given: Any) -> Attentions:
    starts, _, lengths, _, table, alibi, _, _, _, scale, _, causal, left, right, cap = given[4:19]
    how = {"scale": scale, "causal": causal, "window": (left, right), "softcap": cap}
    return requests(given, starts, lengths, table, alibi=alibi, **how)


def flash_3(*given: Any) -> Attentions:
    scale, causal, left, right, cap = given[23:28]
    # New keys, a second query, other rows of the cache, a rotation, and sinks.
    if any(each is not None for each in (*given[3:6], *given[15:20], *given[33:34])):
        raise NoWideForm
    how = {"scale": scale, "causal": causal, "window": (left, right), "softcap": cap}
    return requests(given, given[7], given[11], given[14], **how)


@form("_C::cpu_attention_with_kv_cache", caches=(1, 2), attentions=on_cpu)
def cpu_attention(*given: Any) -> None:
    attend(on_cpu(*given), given[0], given[3])


@form("_vllm_fa2_C::varlen_fwd", caches=(1, 2), attentions=flash_2)
def flash_attention_2(*given: Any) -> list[Tensor]:
    return attend(flash_2(*given), given[0], given[3])


@form("_vllm_fa3_C::fwd", caches=(1, 2), attentions=flash_3)
def flash_attention_3(*given: Any) -> list[Tensor]:
    return attend(flash_3(*given), given[0], given[6])
