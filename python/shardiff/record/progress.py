"""Which parameters the steps so far have really tested."""

from __future__ import annotations

from collections.abc import Iterable

from torch import Tensor
from torch.optim import Optimizer

from shardiff.frameworks.dtensor import local_part
from shardiff.frameworks.local_shard import LocalShard
from shardiff.tensors import has_values


def held_by(optimizers: Iterable[Optimizer]) -> set[int]:
    groups = (group for each in optimizers for group in getattr(each, "param_groups", ()))
    return {id(parameter) for group in groups for parameter in group["params"]}


def is_all_zero(shard: LocalShard) -> bool:
    local = local_part(shard.tensor).detach()
    values = shard.cut(local) if has_values(local) else None
    return values is not None and values.numel() > 0 and not values.any()


class TrainingProgress:
    """A weight of zero hides what feeds it, so it is tested only in a step after it has moved."""

    def __init__(self) -> None:
        self.stepped: set[int] = set()  # the ids of the tensors that an optimizer has had
        self.at_rate_zero: set[int] = set()  # those of them that it has had at no other rate
        self.zero_weights: set[str] = set()  # as the step began
        self.moving: set[str] = set()  # those of them that have a gradient in it
        self.given_a_step: set[str] = set()  # to move in. One that has not by now never will

    def note_start(self, shard: LocalShard, is_zero: bool) -> None:
        if is_zero and shard.is_trained:
            self.zero_weights.update(shard.names)

    def note_gradient(self, name: str, local: Tensor) -> None:
        if name in self.zero_weights and local.any():
            self.moving.add(name)

    def note_step(self, optimizer: Optimizer) -> None:
        for group in optimizer.param_groups:
            tensors = set(map(id, group["params"]))
            if group.get("lr") is not None and not group["lr"]:
                self.at_rate_zero |= tensors - self.stepped
            else:
                self.at_rate_zero -= tensors
            self.stepped |= tensors

    def has_moved(self, tensor: Tensor) -> bool:
        return id(tensor) in self.stepped and id(tensor) not in self.at_rate_zero

    def begin_step(self, shards: list[LocalShard]) -> None:
        if not self.at_rate_zero:
            self.given_a_step |= self.moving
        self.moving = set()
        still_zero = (s for s in shards if s.names[0] in self.zero_weights and is_all_zero(s))
        self.zero_weights = {name for shard in still_zero for name in shard.names}

    def idle(self, shards: list[LocalShard], optimizers: Iterable[Optimizer]) -> list[str]:
        """The parameters whose optimizer has not stepped, while another has."""
        waiting = held_by(optimizers) - self.stepped if self.stepped else set()
        return [s.names[0] for s in shards if id(s.tensor) in waiting and s.is_trained]

    def is_complete(self, shards: list[LocalShard], optimizers: Iterable[Optimizer]) -> bool:
        """Whether it will be once this step has ended."""
        is_waiting = self.at_rate_zero or self.moving - self.given_a_step
        return not is_waiting and not self.idle(shards, optimizers)
