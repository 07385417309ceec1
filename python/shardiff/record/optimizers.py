"""What an optimizer is set to, and what it remembers, as it begins a step."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from shardiff.frameworks.deepspeed import factor_in_kernel
from shardiff.frameworks.dtensor import local_part
from shardiff.frameworks.megatron import given_gradient
from shardiff.tensors import has_values

# These choose a kernel, or belong to a scheduler or a framework's own bookkeeping.
NOT_SETTINGS = {"params", "foreach", "fused", "capturable", "differentiable", "initial_lr", "step"}
MOST_BETAS = 4  # a longer list has an entry for each parameter


@dataclass(frozen=True)
class Pending:
    """Factors that a fused optimizer applies to the gradients as it reads them."""

    loss_scale: float = 1  # GradScaler's, which it divides by
    clip: float = 1


NONE_PENDING = Pending()


def pending_factors(optimizer: torch.optim.Optimizer, options: dict[str, Any]) -> Pending:
    """`options` are the keyword arguments of step()."""
    loss_scale = float(getattr(optimizer, "grad_scale", None) or 1)
    return Pending(loss_scale, factor_in_kernel(optimizer, options))


def step_sizes(optimizer: torch.optim.Optimizer) -> tuple[float, float]:
    """The largest learning rate, and how far an error in a gradient can move its parameter."""
    rate, gain = 0.0, 0.0
    for group in optimizer.param_groups:
        eps = group.get("eps")
        own = float(group.get("lr") or 1)
        rate = max(rate, own)
        gain = max(gain, own / eps if isinstance(eps, float) and eps > 0 else own)
    return rate, gain


def numbers_in(name: str, value: Any) -> Iterator[tuple[str, float]]:
    if isinstance(value, (tuple, list)) and len(value) <= MOST_BETAS:
        for position, item in enumerate(value):
            yield from numbers_in(f"{name}[{position}]", item)
    elif isinstance(value, Tensor) and value.numel() == 1 and has_values(value):
        yield from numbers_in(name, value.item())
    elif isinstance(value, Real) and math.isfinite(value):
        yield name, float(value)


def state_sizes(state: dict[Any, Any]) -> Iterator[tuple[str, float]]:
    """The count of steps, and the sum of the magnitudes of each tensor."""
    for name, value in state.items():
        if name == "step":
            yield from numbers_in(name, value)
        elif isinstance(value, Tensor) and value.is_floating_point() and value.element_size() > 1:
            local = local_part(value)
            size = local.abs().sum(dtype=torch.float32) if has_values(local) else None
            yield from numbers_in(str(name), size)


def describe_optimizer(optimizer: torch.optim.Optimizer, names: dict[int, str]) -> dict[str, Any]:
    """`names` are by the parameters' ids. Any other tensor's state is added up under ""."""
    groups, states = [], defaultdict[str, dict[str, float]](dict)
    for group in optimizer.param_groups:
        if not group["params"]:
            continue
        settings = {
            name: number
            for key, value in group.items()
            if key not in NOT_SETTINGS
            for name, number in numbers_in(str(key), value)
        }
        if hasattr(optimizer, "adam_w_mode"):  # the Adams of DeepSpeed, Apex and Transformer Engine
            settings["decoupled_weight_decay"] = float(optimizer.adam_w_mode)
        known = [names[id(p)] for p in group["params"] if id(p) in names]
        groups.append({"settings": settings, "parameters": known})
        for parameter in group["params"]:
            if given_gradient(parameter) is None or not local_part(parameter).numel():
                continue
            total = states[names.get(id(parameter), "")]
            for name, size in state_sizes(optimizer.state.get(parameter, {})):
                total[name] = size + (0 if name == "step" else total.get(name, 0))
    rate, gain = step_sizes(optimizer)
    facts = {"optimizer": type(optimizer).__name__, "groups": groups, "states": states}
    return {"rate": rate, "gain": gain} | facts
