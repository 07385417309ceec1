"""Trained tensors that the model does not hold, such as a loss's temperature."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any, TypeVar
from unittest.mock import patch

import torch
from torch import Tensor, nn

from shardiff.compat import autograd_number, in_backward, is_initialised
from shardiff.frameworks.local_shard import LocalShard
from shardiff.tensors import tensors_in

PREFIX = "outside."
Kind = TypeVar("Kind")


def live_objects(kind: type[Kind]) -> list[Kind]:
    """isinstance() would wake lazy modules and proxies."""
    objects = gc.get_objects()
    kinds = {each for each in set(map(type, objects)) if issubclass(each, kind)}
    return [each for each in objects if type(each) in kinds]


def leaves_of(roots: Iterable[Tensor]) -> Iterator[tuple[int, Tensor]]:
    """The tensors that a backward pass gives gradients to, each with the number of a use of it."""
    pending: list[Any] = list({root.grad_fn for root in roots} - {None})
    seen = set(pending)
    while pending:
        node = pending.pop()
        for target, _ in node.next_functions:
            if hasattr(target, "variable"):
                yield autograd_number(node), target.variable
            elif target is not None and target not in seen:
                seen.add(target)
                pending.append(target)


class OutsideParameters:
    """They are numbered in the order of their first use, which no layout changes."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.leaves: dict[int, Tensor] = {}  # that may be such tensors, in that order
        self.shards: list[LocalShard] = []

    def watch(
        self, is_known: Callable[[Tensor], bool], hook: Callable[[Tensor], None], cleanup: ExitStack
    ) -> None:
        original = torch.autograd.backward

        def backward(tensors: Any, *args: Any, **kwargs: Any) -> Any:
            leaves = [] if in_backward() else leaves_of(tensors_in(tensors))
            for _, leaf in sorted(leaves, key=lambda each: each[0]):
                if id(leaf) not in self.leaves and not is_known(leaf):
                    self.leaves[id(leaf)] = leaf
                    hook(leaf)
            return original(tensors, *args, **kwargs)

        cleanup.enter_context(patch.object(torch.autograd, "backward", backward))

    def adopt(self, is_trained: Callable[[Tensor], bool]) -> list[LocalShard]:
        """Returns the new ones."""
        known = {id(shard.tensor) for shard in self.shards}
        new = [t for key, t in self.leaves.items() if key not in known and is_trained(t)]
        names = (f"{PREFIX}{len(self.shards) + number}" for number in range(len(new)))
        shards = [LocalShard([name], "", t) for name, t in zip(names, new, strict=True)]
        self.shards += shards
        return shards

    def adopt_without_optimizer(self) -> list[LocalShard]:
        """Those of a module around the model are left out, since the user chose only a part."""
        if not any(isinstance(leaf, nn.Parameter) for leaf in self.leaves.values()):
            return []
        modules = filter(is_initialised, live_objects(nn.Module))
        around = [each for each in modules if any(m is self.model for m in each.modules())]
        left_out = {id(parameter) for module in around for parameter in module.parameters()}
        return self.adopt(lambda t: isinstance(t, nn.Parameter) and id(t) not in left_out)

    def inputs(self) -> list[Tensor]:
        trained = {id(shard.tensor) for shard in self.shards}
        leaves = (leaf for key, leaf in self.leaves.items() if key not in trained)
        return [leaf for leaf in leaves if not isinstance(leaf, nn.Parameter)]

    def forget_inputs(self) -> None:
        """At a step's end. A batch that required gradients must not be kept alive."""
        self.leaves = {key: t for key, t in self.leaves.items() if isinstance(t, nn.Parameter)}
