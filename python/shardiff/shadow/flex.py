"""flex_attention, a few heads at a time. Run eagerly, it holds about 60 bytes for every score."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardiff.compat import tree_map

SCORES_AT_ONCE = 1 << 24
# For each operator: how many leading tensors have heads, and where the mask is.
LAYOUTS = {"flex_attention": (3, 4), "flex_attention_backward": (7, 9)}


def from_head(function: Callable[..., Any], place: int, first: int) -> Callable[..., Any]:
    """For a function whose argument at that place is the number of a head."""
    return lambda *given: function(*given[:place], given[place] + first, *given[place + 1 :])


def call_in_pieces(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Any other higher-order operator is called as it is."""
    if func.name() not in LAYOUTS or kwargs:
        return func(*args, **kwargs)
    (tensors, mask), (q, k) = LAYOUTS[func.name()], args[:2]
    groups = k.shape[1]
    step = max(1, SCORES_AT_ONCE * groups // max(1, q.shape[:3].numel() * k.shape[2]))
    if step >= groups:
        return func(*args)
    results = []
    for group in range(0, groups, step):
        own = [
            None
            if t is None
            else t.unflatten(1, (groups, -1))[:, group : group + step].flatten(1, 2)
            for t in args[:tensors]
        ]
        first = group * q.shape[1] // groups
        own += [from_head(each, 2, first) for each in args[tensors:mask]]
        own.append((*args[mask][:-1], from_head(args[mask][-1], 1, first)))
        results.append(func(*own, *args[mask + 1 :]))

    def joined(parts: tuple[Any, ...], like: Tensor) -> Any:
        if not isinstance(parts[0], Tensor):  # the gradients of what the score function reads
            return tree_map(lambda *each: None if each[0] is None else sum(each), *parts)
        whole = torch.cat(parts, 1)
        return torch.empty_like(like).copy_(whole) if whole.shape == like.shape else whole

    return tuple(joined(each, args[min(i, 2)]) for i, each in enumerate(zip(*results, strict=True)))
