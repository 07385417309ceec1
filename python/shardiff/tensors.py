"""Getting at the plain tensors inside arguments, results and PyTorch's wrappers."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from shardiff.compat import is_functorch_wrapper, tree_leaves, unobserved
from shardiff.frameworks.dtensor import local_part


def tensors_in(value: Any) -> list[Tensor]:
    """Of an operator's argument or result. Nearly all are one tensor or no list, which is quick."""
    if isinstance(value, Tensor):
        return [value]
    if not isinstance(value, (list, tuple)):
        return []
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def named_tensors(value: Any, name: str = "") -> Iterator[tuple[str, Tensor]]:
    """The tensors in nested tuples, mappings and dataclasses, each with its path.

    pytree would stop at any class that was not registered with it, such as a user's dataclass.
    """
    if isinstance(value, Tensor):
        yield name, value
        return
    items: Any = ()
    if isinstance(value, Mapping):
        items = value.items()
    elif isinstance(value, (tuple, list)):
        items = enumerate(value)
    elif dataclasses.is_dataclass(value):
        items = ((f.name, getattr(value, f.name, None)) for f in dataclasses.fields(value))
    for key, item in items:
        yield from named_tensors(item, f"{name}.{key}" if name else str(key))


def has_values(local: Tensor) -> bool:
    """False on the meta device, for a wrapper, and where offloading has freed the memory."""
    if local.is_meta or local.layout != torch.strided or local.is_nested or local.is_quantized:
        return False
    if torch.nn.parameter.is_lazy(local) or is_functorch_wrapper(local):
        return False
    is_plain = type(local).__torch_dispatch__ is Tensor.__torch_dispatch__
    return is_plain and (local.numel() == 0 or local.untyped_storage().nbytes() > 0)


def is_float(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def as_real(tensor: Tensor) -> Tensor:
    """Complex numbers become pairs along the last dimension."""
    if not tensor.is_complex():
        return tensor.resolve_neg()
    pairs = torch.view_as_real(tensor.resolve_conj())
    return pairs.flatten(-2) if tensor.dim() else pairs


def local_copy(tensor: Tensor) -> Tensor:
    with unobserved():
        local = local_part(tensor).detach()
        return local.to("cpu", copy=True, memory_format=torch.contiguous_format)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
