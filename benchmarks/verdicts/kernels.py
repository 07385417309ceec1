"""Correct ways to compute a layer in PyTorch, whole or on ranks."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import reduce
from itertools import product

import torch
import torch.nn.functional as F
from layers import SUMMED, Layer, Tensors
from torch import Tensor

Forward = Callable[[Tensor, Tensor, Tensor | None, float], Tensor]


@dataclass
class Case:
    """What `shardiff check` is given."""

    op: str
    full: Tensors
    ranks: list[Tensors]
    label: str
    flags: list[str] = field(default_factory=list)
    inaccurate: set[str] = field(default_factory=set)  # results whose kernel is shown to be so


def plus(value: Tensor, bias: Tensor | None) -> Tensor:
    return value if bias is None else value + bias


def split_k(x: Tensor, weight: Tensor, bias: Tensor | None, _eps: float) -> Tensor:
    """Up to 8 slices of at least 64 terms, each rounded, as cuBLAS may compute a product."""
    slices = max(1, min(8, x.shape[1] // 64))
    parts = (
        F.linear(a, w).float()
        for a, w in zip(x.chunk(slices, 1), weight.chunk(slices, 1), strict=True)
    )
    return plus(reduce(torch.add, parts), bias).to(x.dtype)


def inverse_rms(x: Tensor, eps: float) -> Tensor:
    return x.float() * (x.float().square().mean(-1, keepdim=True) + eps).rsqrt()


def wide_layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    wide_bias = None if bias is None else bias.float()
    return F.layer_norm(x.float(), weight.shape, weight.float(), wide_bias, eps).to(x.dtype)


def apex_layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    return plus(weight * F.layer_norm(x.float(), weight.shape, eps=eps).to(x.dtype), bias)


FORMS: dict[str, dict[str, Forward]] = {
    "linear": {
        "native": lambda x, w, b, _: F.linear(x, w, b),
        "separate bias": lambda x, w, b, _: plus(x @ w.T, b),
        "split-K": split_k,
    },
    "layernorm": {
        "native": lambda x, w, b, eps: F.layer_norm(x, w.shape, w, b, eps),
        "widened": wide_layer_norm,
        "apex": apex_layer_norm,
    },
    "rmsnorm": {
        "native": lambda x, w, _, eps: F.rms_norm(x, w.shape, w, eps),
        "widened": lambda x, w, _, eps: (inverse_rms(x, eps) * w.float()).to(x.dtype),
        "llama": lambda x, w, _, eps: w * inverse_rms(x, eps).to(x.dtype),
    },
}


def results(forward: Forward, operands: Tensors, eps: float, micro_batches: int = 1) -> Tensors:
    """The output and the gradients, with those of the parameters accumulated in their own dtype."""
    leaves = {n: t.clone().requires_grad_() for n, t in operands.items() if n != "grad_output"}
    outputs = []
    for x, gradient in zip(
        leaves["input"].chunk(micro_batches),
        operands["grad_output"].chunk(micro_batches),
        strict=True,
    ):
        outputs.append(forward(x, leaves["weight"], leaves.get("bias"), eps))
        torch.autograd.backward(outputs[-1], gradient)
    gradients = {f"grad_{n}": t.grad for n, t in leaves.items() if t.grad is not None}
    return {"output": torch.cat(outputs).detach(), **gradients}


def ring(parts: list[Tensor]) -> Tensor:
    return reduce(torch.add, parts)


def tree(parts: list[Tensor]) -> Tensor:
    half = len(parts) // 2
    return parts[0] if half == 0 else tree(parts[:half]) + tree(parts[half:])


SUMS: dict[str, Callable[[list[Tensor]], Tensor]] = {
    "ring": ring,
    "reversed ring": lambda parts: ring(parts[::-1]),
    "tree": tree,
    "fp32": lambda parts: ring([part.float() for part in parts]).to(parts[0].dtype),
}


def rank_results(
    forward: Forward, shards: list[Tensors], sharding: str, eps: float, micro_batches: int = 1
) -> list[Tensors]:
    """Before any sum across ranks. A row-parallel layer's first rank alone adds the bias."""
    later = [
        {n: t for n, t in shard.items() if n != "bias" or sharding != "row"} for shard in shards[1:]
    ]
    return [results(forward, shard, eps, micro_batches) for shard in [shards[0], *later]]


def operator_of(layer: Layer, sharding: str) -> str:
    return f"{sharding}-linear" if layer.kind == "linear" else layer.kind


def inaccurate_sums(layer: Layer, computed: Tensors) -> set[str]:
    """The parameters' gradients that are over twice as far from fp64 as the widened kernel's."""
    wide = {name: t.double() for name, t in layer.operands.items()}
    exact = results(FORMS[layer.kind]["native"], wide, layer.eps)
    widened = results(FORMS[layer.kind]["widened"], layer.operands, layer.eps)
    return {
        name
        for name, order in product(("grad_weight", "grad_bias"), (1, 2, math.inf))
        if name in exact
        and torch.dist(computed[name], exact[name], order)
        > 2 * torch.dist(widened[name], exact[name], order)
    }


def correct_case(
    layer: Layer,
    sharding: str,
    ranks: int,
    forms: tuple[str, str],
    order: str,
    micro_batches: int = 1,
) -> Case:
    whole, sharded = (FORMS[layer.kind][form] for form in forms)
    shards = layer.shards(sharding, ranks)
    computed = rank_results(sharded, shards, sharding, layer.eps, micro_batches)
    totals = {
        name: SUMS[order]([c[name] for c in computed])
        for name in SUMMED[sharding]
        if name in computed[0]
    }
    case = Case(
        operator_of(layer, sharding),
        layer.operands | results(whole, layer.operands, layer.eps),
        [shard | own | totals for shard, own in zip(shards, computed, strict=True)],
        f"{layer.label}; {sharding} on {len(shards)}, {forms}, {order}, {micro_batches} steps",
        ["--eps", str(layer.eps)],
    )
    # PyTorch's CPU kernel adds these up in the layer's own 16 bits.
    if layer.kind == "layernorm" and layer.dtype != torch.float32:
        for form, side in zip(forms, (case.full, totals), strict=True):
            case.inaccurate |= inaccurate_sums(layer, side) if form == "native" else set()
    return case
