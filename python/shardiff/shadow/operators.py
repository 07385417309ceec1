"""What the shadow run must know about an operator, from its schema and its Rule."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor

from shardiff.compat import is_only_composite, schema_of, storage_key
from shardiff.format.schema import Sources
from shardiff.record.rules import DEFAULT_RULE, Route, Rule, rule_for
from shardiff.shadow.pages import Pages
from shardiff.tensors import has_values, is_float, tensors_in


@dataclass(frozen=True)
class Operator:
    name: str  # such as aten::add, without the overload
    route: Route
    arguments: tuple[str, ...]
    written: frozenset[str]
    overwritten: frozenset[str]
    is_seeded: bool
    takes_dtype: bool
    defaults: dict[str, Any] = field(default_factory=dict)
    rule: Rule = DEFAULT_RULE

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The dispatcher leaves out an argument that has its default value."""
        return dict(zip(self.arguments, args, strict=False)) | kwargs

    def is_random(self, named: dict[str, Any]) -> bool:
        """One that may drop values draws no number at a rate of 0, or outside training."""
        if not self.is_seeded and "dropout_p" not in self.arguments:
            return False
        named = self.defaults | named
        rates = ("p",) if self.name == "aten::native_dropout" else ("dropout_p", "dropout")
        if self.name == "aten::_cudnn_rnn" and named["num_layers"] == 1:  # it drops between layers
            return False
        is_training = named.get("train", named.get("training")) is not False
        return is_training and all(named[rate] for rate in rates if rate in named)


@dataclass
class Use:
    """One call of an operator."""

    operator: Operator
    named: dict[str, Any]
    wide_named: dict[str, Any] = field(default_factory=dict)
    caches: dict[str, tuple[Pages, Pages]] = field(default_factory=dict)  # among the arguments
    inputs: list[Tensor] = field(default_factory=list)
    targets: list[Tensor] = field(default_factory=list)  # written in place
    results: list[Any] = field(default_factory=list)
    sources: Sources = frozenset()
    # What a _foreach operator computes for one tensor of its lists does not depend on the others.
    by_position: dict[int, Sources] = field(default_factory=dict)
    # How many choices, or sides of a kink, the real values took otherwise than their twins.
    deviations: list[int] = field(default_factory=list)

    def has_floats(self) -> bool:
        return any(is_float(t) for value in self.named.values() for t in tensors_in(value))

    def is_repeated(self) -> bool:
        if self.operator.rule.is_exact or self.operator.is_random(self.named):
            return False
        return not any(t.is_meta for t in self.inputs + self.targets)

    def makes_host_wait(self) -> bool:
        """For the current stream, as .item() and a blocking copy between devices do."""
        if not self.operator.rule.is_cast:
            return any(
                not isinstance(result, (Tensor, list, type(None))) for result in self.results
            )
        devices = {t.device for t in self.inputs + tensors_in(self.results)}
        return len(devices) > 1 and not self.named.get("non_blocking")

    def new_tensors(self) -> list[Tensor]:
        known = {storage_key(t) for t in self.inputs + self.targets if has_values(t)}
        results = filter(has_values, tensors_in(self.results))
        return [tensor for tensor in results if storage_key(tensor) not in known]

    def float_results(self) -> list[Tensor]:
        return [t for t in tensors_in(self.results) + self.targets if is_float(t) and not t.is_meta]


def route_of(func: Any, name: str) -> Route:
    if (route := rule_for(name).route) is not None:
        return route
    if func.namespace in ("profiler", "prim"):
        return Route.PASS
    if func.namespace == "c10d":
        return Route.COLLECTIVE
    # These arrive whole where autograd is off, and to() or reshape() would pass for views.
    if is_only_composite(func):
        return Route.DECOMPOSE
    if func.is_view or torch.Tag.inplace_view in func.tags:
        return Route.PASS
    return Route.REPEAT if func.namespace in ("aten", "prims") else Route.ENTER


@cache
def operator_of(func: Any) -> Operator:
    name, arguments = schema_of(func).name, schema_of(func).arguments
    rule = rule_for(name)
    written = [a for a in arguments if a.alias_info is not None and a.alias_info.is_write]
    is_foreign = func.namespace != "aten" and not rule.updates
    return Operator(
        name=name,
        route=route_of(func, name),
        arguments=tuple(a.name for a in arguments),
        written=frozenset([*(a.name for a in written), *rule.also_writes]),
        overwritten=frozenset(a.name for a in written if a.is_out or rule.overwrites or is_foreign),
        is_seeded=torch.Tag.nondeterministic_seeded in func.tags,
        takes_dtype=any(a.name == "dtype" and a.kwarg_only for a in arguments),
        defaults={a.name: a.default_value for a in arguments if a.has_default_value()},
        rule=rule,
    )
