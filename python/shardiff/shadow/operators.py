"""What the shadow run must know about an operator, mostly from its schema."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey

from shardiff.observer import Sources
from shardiff.tensors import has_values, is_float

# fmt: off
# They give another name to memory, and their schemas do not say so.
ALIASING = {
    "aten::_unsafe_view", "aten::unsafe_split", "aten::unsafe_split_with_sizes", "aten::set_",
    "aten::record_stream", "aten::resize_", "aten::is_pinned", "aten::is_same_size",
    "aten::_has_compatible_shallow_copy_type", "aten::_fused_sdp_choice", "aten::is_set_to",
    "_c10d_functional::wait_tensor", "_c10d_functional::_wrap_tensor_autograd",
}
ALLOCATING = {
    "aten::empty", "aten::empty_like", "aten::empty_strided", "aten::empty_permuted",
    "aten::new_empty", "aten::new_empty_strided",
}
# These take only a shape from their first argument.
SHAPED_LIKE = {
    "aten::zeros_like", "aten::ones_like", "aten::full_like", "aten::new_zeros", "aten::new_ones",
    "aten::new_full", "aten::rand_like", "aten::randn_like", "aten::randint_like",
}
EXACT = {
    "aten::zeros", "aten::ones", "aten::zeros_like", "aten::ones_like", "aten::new_zeros",
    "aten::new_ones", "aten::_amp_update_scale_",
}
# These do not read what they write.
OVERWRITING = {
    "aten::copy_", "aten::fill_", "aten::zero_", "aten::_foreach_copy_", "aten::_foreach_zero_",
    "aten::index_put_", "aten::_index_put_impl_", "aten::index_copy_", "aten::index_fill_",
    "aten::scatter_", "aten::masked_fill_", "aten::masked_scatter_", "aten::normal_",
    "aten::uniform_", "aten::bernoulli_", "aten::random_", "aten::exponential_",
}
# Their schemas hide that they update the running statistics.
BATCH_NORMS = {
    "aten::native_batch_norm", "aten::cudnn_batch_norm", "aten::miopen_batch_norm",
    "aten::batch_norm_update_stats", "aten::batch_norm_gather_stats",
    "aten::batch_norm_gather_stats_with_counts",
}
# Kernels insist on fp32 here, and overflow is the real run's to find.
NARROW_ARGUMENTS = {"found_inf", "grad_scale", "state_steps"}
# fmt: on


class Route(Enum):
    PASS = auto()  # it changes no values
    ALLOCATE = auto()
    DECOMPOSE = auto()  # it is made of other operators, which come back to the mode
    ENTER = auto()  # it is not PyTorch's own, so the operators inside it are followed
    COLLECTIVE = auto()
    RELOCATE = auto()  # it moves its arguments into a new buffer, and its schema does not say so
    REPEAT = auto()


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
        if self.operator.name in EXACT or self.operator.is_random(self.named):
            return False
        return not any(t.is_meta for t in self.inputs + self.targets)

    def new_tensors(self) -> list[Tensor]:
        known = {storage_key(t) for t in self.inputs + self.targets if has_values(t)}
        results = filter(has_values, tensors_in(self.results))
        return [tensor for tensor in results if storage_key(tensor) not in known]

    def float_results(self) -> list[Tensor]:
        return [t for t in tensors_in(self.results) + self.targets if is_float(t) and not t.is_meta]


def route_of(func: Any, name: str) -> Route:
    if name in ALIASING or func.namespace in ("profiler", "prim"):
        return Route.PASS
    if func.namespace == "c10d":
        return Route.COLLECTIVE
    # These arrive whole where autograd is off, and to() or reshape() would pass for views.
    has_kernel = func.has_kernel_for_dispatch_key
    if has_kernel(DispatchKey.CompositeImplicitAutograd) and not any(
        has_kernel(key)
        for key in (DispatchKey.CPU, DispatchKey.CUDA, DispatchKey.CompositeExplicitAutograd)
    ):
        return Route.DECOMPOSE
    if func.is_view or torch.Tag.inplace_view in func.tags:
        return Route.PASS
    if name == "aten::_cudnn_rnn_flatten_weight":
        return Route.RELOCATE
    if name in ALLOCATING:
        return Route.ALLOCATE
    return Route.REPEAT if func.namespace in ("aten", "prims") else Route.ENTER


@cache
def operator_of(func: Any) -> Operator:
    name, arguments = func._schema.name, func._schema.arguments
    written = [a for a in arguments if a.alias_info is not None and a.alias_info.is_write]
    statistics = {"running_mean", "running_var"} if name in BATCH_NORMS else set()
    is_foreign = func.namespace != "aten"
    return Operator(
        name=name,
        route=route_of(func, name),
        arguments=tuple(a.name for a in arguments),
        written=frozenset({a.name for a in written} | statistics),
        overwritten=frozenset(
            a.name for a in written if a.is_out or name in OVERWRITING or is_foreign
        ),
        is_seeded=torch.Tag.nondeterministic_seeded in func.tags,
        takes_dtype=any(a.name == "dtype" and a.kwarg_only for a in arguments),
        defaults={a.name: a.default_value for a in arguments if a.has_default_value()},
    )


def storage_key(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []
