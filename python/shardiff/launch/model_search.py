"""Which of a script's modules is its model."""

from __future__ import annotations

import gc
from collections.abc import Iterable

from torch import Tensor, nn
from torch.optim import Optimizer

from shardiff.compat import children_of, is_initialised
from shardiff.record.outside_parameters import live_objects


def has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def contains(outer: nn.Module, inner: nn.Module) -> bool:
    return any(module is inner for module in outer.modules())


def live_modules() -> list[nn.Module]:
    """A module does not know its parent, and a script may call only the parts of its model."""
    gc.collect()
    return list(filter(is_initialised, live_objects(nn.Module)))


def outermost(modules: list[nn.Module]) -> list[nn.Module]:
    children = {id(child) for module in modules for child in children_of(module).values()}
    return [module for module in modules if id(module) not in children]


def parameters_of(optimizers: Iterable[Optimizer]) -> list[Tensor]:
    return [p for each in optimizers for group in each.param_groups for p in group["params"]]


def trained_model(called: nn.Module, optimizers: Iterable[Optimizer]) -> nn.Module | None:
    """The module that holds the optimizers' parameters, or a list of those that share them.

    None if no module holds any, as with the flat buffers of DeepSpeed and Megatron.
    """
    stepped = [id(parameter) for parameter in parameters_of(optimizers)]
    if not stepped:
        return None
    wanted = set(stepped)
    holders = [
        (root, wanted & set(map(id, root.parameters()))) for root in outermost(live_modules())
    ]
    # A module that is left over from sharding may share parameters with the one that runs.
    holders.sort(key=lambda holder: (contains(holder[0], called), len(holder[1])), reverse=True)
    parts: list[nn.Module] = []
    covered: set[int] = set()
    for parameter in stepped:
        holder = next((each for each in holders if parameter in each[1]), None)
        if holder is not None and parameter not in covered:
            parts.append(holder[0])
            covered |= holder[1]
    return nn.ModuleList(parts) if len(parts) > 1 else next(iter(parts), None)


def whole_around(called: nn.Module) -> nn.Module:
    """The largest module of which the called one is a part."""
    around = [root for root in outermost(live_modules()) if contains(root, called)]
    return max(around, key=lambda root: len(list(root.modules())), default=called)


def module_of_class(called: nn.Module, name: str) -> nn.Module | None:
    """Of that class, inside the called module or else around it."""

    def is_named(module: nn.Module) -> bool:
        return any(cls.__name__ == name for cls in type(module).__mro__)

    inside = next(filter(is_named, called.modules()), None)
    if inside is not None:
        return inside
    return next((m for m in filter(is_named, live_modules()) if contains(m, called)), None)
