"""Wide forms of cuDNN's LSTM, GRU and plain RNN.

cuDNN takes fp64, but not the real run's packed weights or the reserve that its forward pass left.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from shardiff.shadow.wide_forms import NoWideForm, register

LAYOUT = ("mode", "hidden_size", "proj_size", "num_layers", "batch_first", "bidirectional")
BACKWARD_ONLY = ("output", "grad_output", "grad_hy", "grad_cy", "reserve", "output_mask")


def run_forward(named: dict[str, Any]) -> tuple[Tensor, ...]:
    """The output, the last hidden and cell states, the reserve and the packed weights."""
    if named["dropout"] and named["train"] and named["num_layers"] > 1:
        raise NoWideForm
    own = {name: value for name, value in named.items() if name not in BACKWARD_ONLY}
    weights = [weight.clone() for weight in named["weight"]]
    weight_buf = torch.ops.aten._cudnn_rnn_flatten_weight.default(
        weights,
        named["weight_stride0"],
        named["input"].shape[-1],
        *(named[name] for name in LAYOUT),
    )
    own |= {"weight": weights, "weight_buf": weight_buf}
    results: tuple[Tensor, ...] = torch.ops.aten._cudnn_rnn.default(**own)
    return results


@register("aten::_cudnn_rnn")
def forward(**named: Any) -> tuple[Tensor, ...]:
    return run_forward(named)[:3]


@register("aten::_cudnn_rnn_backward")
def backward(**named: Any) -> Any:
    output, _, _, reserve, weight_buf = run_forward(named)
    again = {"output": output, "reserve": reserve, "weight_buf": weight_buf}
    return torch.ops.aten._cudnn_rnn_backward.default(**named | again)
