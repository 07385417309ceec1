"""Wide forms of the LSTM layer that PyTorch uses on a CPU. Tensors are [time, batch, features]."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from shardiff.shadow.wide_forms import register

Gates = tuple[Tensor, Tensor, Tensor, Tensor]


def unroll(
    x: Tensor, weights: list[Tensor], h: Tensor, c: Tensor, has_biases: bool
) -> tuple[list[Tensor], list[Tensor], list[Gates]]:
    """The hidden and cell states from before the first step on, and each step's gates."""
    hidden, cells, gates = [h], [c], []
    for driven in x @ weights[0].T + (weights[2] + weights[3] if has_biases else 0):
        i, f, g, o = (driven + hidden[-1] @ weights[1].T).chunk(4, -1)
        i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
        gates.append((i, f, g, o))
        cells.append(f * cells[-1] + i * g)
        hidden.append(o * cells[-1].tanh())
    return hidden, cells, gates


def in_order(x: Tensor, reverse: bool) -> Tensor:
    return x.flip(0) if reverse else x


@register("aten::mkldnn_rnn_layer")
def layer(input: Tensor, reverse: bool, has_biases: bool, **rest: Any) -> tuple[Tensor, ...]:
    weights = [rest[f"weight{number}"] for number in range(4)]
    hidden, cells, _ = unroll(
        in_order(input, reverse), weights, rest["hx_"], rest["cx_"], has_biases
    )
    return in_order(torch.stack(hidden[1:]), reverse), hidden[-1], cells[-1]


@register("aten::mkldnn_rnn_layer_backward")
def layer_backward(
    input: Tensor, reverse: bool, has_biases: bool, **rest: Any
) -> tuple[Tensor, ...]:
    weights = [rest[f"weight{number}"] for number in range(1, 5)]
    x = in_order(input, reverse)
    hidden, cells, gates = unroll(x, weights, rest["hx_"], rest["cx_tmp"], has_biases)
    dy, dh, dc = (
        torch.zeros_like(rest[value]) if rest[gradient] is None else rest[gradient]
        for gradient, value in (("grad_output", "output"), ("grad_hy", "hy_"), ("grad_cy", "cy_"))
    )
    dy, steps = in_order(dy, reverse), []
    for time in reversed(range(len(x))):
        (i, f, g, o), squashed = gates[time], cells[time + 1].tanh()
        dh = dh + dy[time]
        dc = dc + dh * o * (1 - squashed.square())
        parts = g * i * (1 - i), cells[time] * f * (1 - f), i * (1 - g.square())
        steps.append(torch.cat([*(dc * part for part in parts), dh * squashed * o * (1 - o)], -1))
        dh, dc = steps[-1] @ weights[1], dc * f
    driven = torch.stack(steps[::-1])
    flat = driven.flatten(0, 1)
    return (
        in_order(driven @ weights[0], reverse),
        flat.T @ x.flatten(0, 1),
        flat.T @ torch.stack(hidden[:-1]).flatten(0, 1),
        flat.sum(0),
        flat.sum(0),
        dh,
        dc,
    )
