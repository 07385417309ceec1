"""Makes one batch of the ranks' batches."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shardiff.follow.trail import are_equal
from shardiff.tensors import named_tensors


class CannotJoinError(ValueError):
    def __init__(self) -> None:
        super().__init__("shardiff cannot make one batch of the ranks' batches")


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


def parts_at(batches: Sequence[Any], key: Any) -> list[Any]:
    return [(parts_of(batch) or {})[key] for batch in batches]


def stacked(batches: Sequence[Any]) -> Any:
    """For batches that default_collate made, or that a data set gave whole."""
    first, parts = batches[0], parts_of(batches[0])
    if isinstance(first, Tensor) and first.dim():
        return torch.cat(list(batches))
    if isinstance(first, (list, tuple)) and all(isinstance(each, (str, bytes)) for each in first):
        return type(first)(text for batch in batches for text in batch)
    if parts is None:
        if not all(are_equal(first, each) for each in batches):
            raise CannotJoinError
        return first
    return rebuilt(first, {key: stacked(parts_at(batches, key)) for key in parts})


def with_their_rows(whole: Any, batches: Sequence[Any], sizes: list[int]) -> Any:
    """For a collator that draws masks. `whole` has the same samples, collated together.

    It gives the padding, and each rank's batch replaces its rows, with the masks that it drew.
    """
    if (parts := parts_of(whole)) is not None and any(named_tensors(whole)):
        own = {k: with_their_rows(part, parts_at(batches, k), sizes) for k, part in parts.items()}
        return rebuilt(whole, own)
    if not isinstance(whole, Tensor) or not whole.dim():
        return whole
    if [len(batch) for batch in batches] != sizes or len(whole) != sum(sizes):
        raise CannotJoinError
    whole = whole.clone()
    for block, rows in zip(batches, torch.split(whole, sizes), strict=True):
        at_start = rows[tuple(slice(0, size) for size in block.shape)]
        at_end = rows[tuple(slice(-size, None) for size in block.shape)]
        is_padded_on_left = (at_end == block).sum() > (at_start == block).sum()
        (at_end if is_padded_on_left else at_start).copy_(block)
    return whole
