"""All that is followed, for a run on either side. A Recording tells it what the script does."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from shardiff.compat import is_initialised
from shardiff.follow.batches import Batches
from shardiff.follow.drawn import Origins
from shardiff.follow.draws import Draws
from shardiff.follow.readers import Readers
from shardiff.follow.trail import Trail
from shardiff.follow.weights import leave_weights, shards_by_name, take_weights
from shardiff.launch.model_search import has_parameters, outermost
from shardiff.launch.verify_job import VerifyJob
from shardiff.record.names import Names
from shardiff.shadow.escapes import wrap_attribute

SAME_RATE = 1e-9


class Following:
    def __init__(self, job: VerifyJob, is_in_model: Callable[[], bool]) -> None:
        self.trail, self.cleanup = Trail(job), ExitStack()
        self.origins, self.batches = Origins(), Batches(self.trail)
        self.draws = Draws(self.trail, self.batches.is_loading)
        self.draws.is_in_model = is_in_model
        self.readers = Readers(self.trail, lambda: not is_in_model())
        self.draws.before_use = self.readers.before_use
        self.is_training = False
        self.modules: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()
        self.streams: WeakKeyDictionary[Optimizer, str] = WeakKeyDictionary()
        self.classes: Counter[str] = Counter()
        self.own_rates: dict[int, list[Any]] = {}  # of an optimizer that is stepping
        self.passes = 0  # that can have gradients, in the first step
        self.has_stepped = False
        self.turns = 0

    def watch(self, cleanup: ExitStack) -> None:
        cleanup.push(self.cleanup)
        self.batches.watch(self.cleanup)
        if self.trail.job.follows_readers:
            self.readers.watch(self.cleanup)
        self.origins.begin()
        self.cleanup.callback(self.origins.end)
        wrap_attribute(self.cleanup, nn.Module, "__init__", self.make_module)
        self.cleanup.callback(register_optimizer_step_pre_hook(self.before_step).remove)
        self.cleanup.callback(register_optimizer_step_post_hook(self.after_step).remove)

    def make_module(self, original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> None:
        original(module, *args, **kwargs)
        self.modules[self.trail.next_number("modules")] = module

    def begin_training(self) -> None:
        """With the first optimizer or pass. Earlier draws make weights and data sets."""
        if not self.is_training:
            self.is_training = True
            self.draws.watch(self.cleanup)
            if self.trail.job.follows_readers:
                self.readers.begin_training()
            if self.trail.job.splits_batch_norm:
                wrap_attribute(self.cleanup, torch.nn.functional, "batch_norm", self.batch_norm)

    def begin_shadow(self) -> None:
        self.origins.end()
        self.begin_training()
        self.draws.has_passes = True

    def exchange_weights(self, names: Names) -> bool:
        """Returns whether any has changed. `names` are of the whole model."""
        if not self.trail.leads and not self.trail.follows:
            return False
        own = {id(p) for _, module in names.modules for p in module.parameters(recurse=False)}
        made = [module for _, module in sorted(self.modules.items()) if is_initialised(module)]
        roots = filter(has_parameters, outermost(made))
        others = [root for root in roots if own.isdisjoint(map(id, root.parameters()))]
        shards = shards_by_name(names, others)
        if self.trail.leads:
            leave_weights(self.trail, self.origins, shards)
        return self.trail.follows and take_weights(self.trail, self.origins, shards)

    def takes_more_passes(self) -> bool:
        """Call before each that can have gradients.

        A script that divides its micro-batches among the ranks needs their batches in turn.
        """
        self.passes += not self.has_stepped
        if not self.trail.follows or self.has_stepped or self.trail.job.in_turn:
            return False
        most = max(self.trail.items("passes", 0).values(), default=math.inf)
        return bool(self.passes > most) and (self.trail.job.work / "joined").exists()

    def begins_a_ranks_first_pass(self) -> bool:
        """Call before each pass that follows a backward pass.

        A rank prepared its first batch before it had twins, so the reference must round it too.
        """
        self.turns += 1
        return self.trail.job.in_turn and self.turns < len(self.trail.shares)

    def before_step(self, optimizer: Optimizer, *_: Any) -> None:
        """A schedule's length, and often the rate itself, is computed from the number of ranks."""
        if optimizer not in self.streams:
            kind = type(optimizer).__name__
            self.classes[kind] += 1
            self.streams[optimizer] = f"rates {kind} {self.classes[kind]}"
        stream, groups = self.streams[optimizer], optimizer.param_groups
        own: list[Any] = [group.get("lr") for group in groups]
        if not all(isinstance(rate, (int, float)) for rate in own):
            return
        if self.trail.leads:
            self.trail.leave(stream, own)
        if not self.trail.follows:
            return
        number = self.trail.next_number(stream)
        theirs = next(iter(self.trail.items(stream, number).values()), own)
        if len(theirs) != len(own):
            theirs = theirs[:1] * len(own) if len(set(theirs)) == len(set(own)) == 1 else own
        self.own_rates[id(optimizer)] = own
        for group, before, rate in zip(groups, own, theirs, strict=True):
            group["lr"] = rate
            if not math.isclose(before, rate, rel_tol=SAME_RATE):
                detail = (
                    f"The reference took the ranks' learning rate, {rate:.4g} in step {number + 1}."
                    f" By itself it would have had {before:.4g}."
                )
                self.trail.adjusted.setdefault("learning-rate", detail)

    def after_step(self, optimizer: Optimizer, *_: Any) -> None:
        """Many schedules compute the next rate from the last."""
        for group, rate in zip(
            optimizer.param_groups, self.own_rates.pop(id(optimizer), ()), strict=False
        ):
            group["lr"] = rate
        if self.trail.leads and not self.has_stepped:
            self.trail.leave("passes", self.passes, 0)
        self.has_stepped = True

    def batch_norm(
        self,
        original: Any,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Normalises each rank's samples on their own, where the ranks did."""

        def normalise(part: Tensor, keeps_statistics: bool) -> Any:
            running = (running_mean, running_var) if keeps_statistics else (None, None)
            # A function mode calls it again by its name.
            with patch.object(torch.nn.functional, "batch_norm", original):
                return original(part, *running, weight, bias, training, *args, **kwargs)

        trail, stream = self.trail, f"batch norm {torch.is_grad_enabled()}"
        if training and trail.leads:
            trail.leave(stream, len(input))
        sizes = trail.items(stream, trail.next_number(stream)) if training and trail.follows else {}
        parts = [sizes[rank] for rank in trail.shares or sizes if rank in sizes]
        if len(parts) < 2 or sum(parts) != len(input):
            return normalise(input, True)
        trail.adjusted["batch-norm"] = "The reference's BatchNorm took each rank's samples alone."
        return torch.cat(
            [normalise(part, i == 0) for i, part in enumerate(torch.split(input, parts))]
        )
