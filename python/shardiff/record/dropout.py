"""Draws dropout's masks, so that they can be compared, and applies none.

No two layouts draw the same masks, so runs that applied them could not be compared.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardiff.compat import FUNCTIONS_OF_NN, in_backward, is_tracing, unobserved
from shardiff.frameworks.dtensor import local_part
from shardiff.record.observer import Observer
from shardiff.shadow.escapes import wrap_attribute
from shardiff.tensors import has_values

DROPOUTS = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
KEEPS_ALL = -1e-30  # Inductor keeps what is above the rate, and a random number may be 0
LEAST_RATE = 1e-30  # attention takes none below 0
RATE_IN_ATTENTION = 4  # its position among the arguments


def fingerprint(tensor: Tensor) -> float:
    values = tensor.detach().flatten().double().nan_to_num(0, 0, 0)
    weights = torch.arange(len(values), dtype=torch.float64, device=values.device).cos()
    return float((values * weights).sum())


def leave_dropout_out(observer: Observer, cleanup: ExitStack) -> None:
    def note(rate: float, **fingerprints: float) -> None:
        stack, call, _ = observer.graph.here()
        place = {"call": call, "stack": stack, "step": observer.step, "recomputed": in_backward()}
        observer.dropouts.append(place | {"rate": float(rate)} | fingerprints)

    def dropout(original: Any, input: Tensor, p: float, train: bool) -> Tensor:
        local = local_part(input)
        # A DTensor's masks come from a generator that PyTorch keeps in step.
        if not train or not p or local is not input or not has_values(local):
            note(p if train else 0)
            return input
        with unobserved():
            mask = original(torch.ones_like(local), p, True)
            fingerprints = {"input": fingerprint(local), "mask": fingerprint(mask)}
        note(p, **fingerprints)
        return input

    def leave_out(rate: float) -> float:
        note(rate)
        return 0.0

    replace_dropout(dropout, leave_out, cleanup)


def leave_dropout_out_plainly(cleanup: ExitStack) -> None:
    """Compiled code keeps its dropout, and so its fused kernels, but with a mask that keeps all.

    Outside it, the masks are drawn as a capture draws them.
    """

    def is_compiled() -> bool:
        return torch.compiler.is_compiling() or is_tracing()

    def dropout(original: Any, input: Tensor, p: float, train: bool) -> Tensor:
        if train and p and is_compiled():
            return torch.native_dropout(input, KEEPS_ALL, True)[0]
        if train and p and has_values(input):
            original(torch.ones_like(input), p, True)
        return input

    replace_dropout(dropout, lambda rate: LEAST_RATE if rate and is_compiled() else 0.0, cleanup)


def replace_dropout(
    dropout: Callable[..., Tensor], rate_for: Callable[[float], float], cleanup: ExitStack
) -> None:
    """`rate_for` replaces the rate of attention or of a recurrent layer."""

    def attention(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) <= RATE_IN_ATTENTION:
            return original(*args, **kwargs | {"dropout_p": rate_for(kwargs.get("dropout_p", 0))})
        rate = rate_for(args[RATE_IN_ATTENTION])
        return original(*args[:RATE_IN_ATTENTION], rate, *args[RATE_IN_ATTENTION + 1 :], **kwargs)

    def recurrent(original: Any, /, *args: Any) -> Any:
        """The rate is the only float among the arguments."""
        return original(*(rate_for(each) if isinstance(each, float) else each for each in args))

    wrap = partial(wrap_attribute, cleanup)
    for owner in (FUNCTIONS_OF_NN, torch):
        for name in DROPOUTS:
            wrap(owner, name, dropout)
            wrap(owner, name + "_", dropout)
    for name in RECURRENT:
        wrap(FUNCTIONS_OF_NN, name, recurrent)
    wrap(torch.nn.functional, "scaled_dot_product_attention", attention)
