"""Makes one batch of the ranks' batches."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


class CannotJoinError(ValueError):
    pass


def rebuilt(like: Any, parts: dict[Any, Any]) -> Any:
    """A container of the same class, with these parts."""
    if isinstance(like, (list, tuple)):
        return getattr(like, "_make", type(like))(parts.values())
    made = copy.copy(like)
    for key, part in parts.items():
        if isinstance(made, MutableMapping):
            made[key] = part
        else:
            object.__setattr__(made, key, part)
    return made


def parts_of(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, Mapping):
        return dict(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return dict(enumerate(value)) if isinstance(value, (list, tuple)) else None


def with_padding(tensors: list[Tensor], padded: Any) -> Tensor:
    """`padded` has the same samples, collated together, and so the collator's own padding.

    Each rank's block replaces its part, since the collator may have drawn other masks this time.
    """
    fits = isinstance(padded, Tensor) and all(t.dim() == padded.dim() for t in tensors)
    if not fits or len(padded) != sum(map(len, tensors)):
        raise CannotJoinError("their shapes differ")
    whole: Tensor = padded.clone()
    for block, rows in zip(tensors, torch.split(whole, [len(t) for t in tensors]), strict=True):
        if any(own > room for own, room in zip(block.shape, rows.shape, strict=True)):
            raise CannotJoinError("their shapes differ")
        at_start = rows[tuple(slice(0, size) for size in block.shape)]
        at_end = rows[tuple(slice(-size, None) for size in block.shape)]
        is_padded_on_left = (at_end == block).sum() > (at_start == block).sum()
        (at_end if is_padded_on_left else at_start).copy_(block)
    return whole


def joined(values: Sequence[Any], padded: Callable[[], Any], size: int) -> Any:
    """`padded` gives the same part of all samples collated again. `size` is the first batch's."""
    first = values[0]
    if isinstance(first, np.ndarray) and first.ndim:
        arrays = [torch.as_tensor(each) for each in values]
        return joined(arrays, lambda: torch.as_tensor(padded()), size).numpy()
    if isinstance(first, Tensor) and first.dim():
        if all(each.shape[1:] == first.shape[1:] for each in values):
            is_per_sample = all(len(each) % size == 0 for each in values[:1])
            return torch.cat(list(values)) if is_per_sample else padded()
        return with_padding(list(values), padded())
    parts = parts_of(first)
    if parts is None:  # such as a count of tokens, or the longest length
        return first if all(each == first for each in values) and not is_number(first) else padded()
    is_list = isinstance(first, (list, tuple))
    if is_list and first and len(first) == size and not isinstance(first[0], (Tensor, Mapping)):
        return type(first)(item for each in values for item in each)  # one item for each sample
    others = [parts_of(each) or {} for each in values]
    if any(each.keys() != parts.keys() for each in others):
        return padded()

    def part(key: Any) -> Any:
        return joined([each[key] for each in others], lambda: (parts_of(padded()) or {})[key], size)

    return rebuilt(first, {key: part(key) for key in parts})


def is_number(value: Any) -> bool:
    return isinstance(value, (int, float, Tensor)) and not isinstance(value, bool)
