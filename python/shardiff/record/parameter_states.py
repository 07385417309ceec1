"""Divides a capture into steps, and records the parameters after each."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from shardiff.compat import (
    buffers_in,
    in_backward,
    parameters_in,
    unobserved,
)
from shardiff.format.schema import Phase
from shardiff.frameworks.accelerate import call_when_loaded
from shardiff.frameworks.dtensor import local_part
from shardiff.frameworks.fsdp1 import is_flat_parameter
from shardiff.frameworks.local_shard import LocalShard
from shardiff.frameworks.megatron import gathers_late
from shardiff.record.end_results import EndResults, sample_of
from shardiff.record.names import Names, dotted
from shardiff.record.observer import Observer
from shardiff.record.optimizers import describe_optimizer
from shardiff.record.outside_parameters import live_objects
from shardiff.record.parameter_gradients import GradientRecorder
from shardiff.record.parameter_starts import StartRecorder
from shardiff.tensors import as_real, has_values


class ParameterRecorder:
    """A step ends where a forward pass follows an update, or with the capture."""

    def __init__(self, names: Names, observer: Observer, cleanup: ExitStack) -> None:
        self.names, self.observer, self.cleanup = names, observer, cleanup
        self.before_update: Callable[[], None] = lambda: None
        self.results = EndResults(observer)
        self.starts = StartRecorder(names, observer, self.results)
        self.gradients = GradientRecorder(self.starts, cleanup)
        self.idle: list[str] = []
        self.updates: list[dict[str, Any]] = []
        self.step_hooks: dict[int, RemovableHandle] = {}  # by the optimizer's id
        self.unused_updates: dict[str, tuple[LocalShard, int]] = {}  # with their rows
        self.has_updated = False  # in the step that is under way

    def watch(self) -> None:
        self.starts.record_starts()
        for name, module in self.names.distinct_modules():
            hook = module.register_forward_pre_hook(partial(self.before_forward, name))
            self.cleanup.callback(hook.remove)
            self.gradients.hook_parameters(name, module)
            call_when_loaded(module, partial(self.before_forward, name, module), self.cleanup)
        self.cleanup.callback(register_optimizer_step_pre_hook(self.hook_optimizer).remove)
        self.starts.outside.watch(
            self.gradients.is_of_the_model, self.gradients.hook_outside, self.cleanup
        )
        self.observer.before_write = self.before_write
        self.observer.parameter_at = self.starts.parameter_at
        self.observer.note_broadcast = self.starts.note_broadcast

    def before_forward(self, path: str, module: nn.Module, *_: Any) -> None:
        """FSDP, offloading and lazy layers have other parameters while they run."""
        if torch.is_grad_enabled():  # a hook would keep an offloaded weight in memory
            self.gradients.hook_parameters(path, module)
        for kind, tensors in (("parameter", parameters_in(module)), ("buffer", buffers_in(module))):
            for name, tensor in tensors.items():
                if tensor is not None and not is_flat_parameter(tensor):
                    self.starts.note_in_use(path, name, tensor, kind)
                    self.read_late_update(dotted(path, name))

    def hook_optimizer(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        """Its own hooks run after the global ones, and may still reduce or clip the gradients."""
        if (earlier := self.step_hooks.pop(id(optimizer), None)) is not None:
            earlier.remove()
        self.step_hooks[id(optimizer)] = optimizer.register_step_pre_hook(self.before_step)
        self.cleanup.callback(self.step_hooks[id(optimizer)].remove)

    def before_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> Any:
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            return self.record_step_gradients(optimizer, kwargs)

        def closure_then_record() -> Any:
            loss = closure()
            self.record_step_gradients(optimizer, kwargs)
            return loss

        return args[:1], kwargs | {"closure": closure_then_record}

    def record_step_gradients(
        self, optimizer: torch.optim.Optimizer, options: dict[str, Any]
    ) -> None:
        self.begin_update()
        with unobserved():
            self.gradients.record_stepped(optimizer, options)
            owner = f"{type(optimizer).__module__.partition('.')[0]}'s {type(optimizer).__name__}"
            self.observer.stepping = self.observer.graph.here()[0], f"is in {owner}"
            self.starts.progress.note_step(optimizer)
            names = {id(h.tensor): h.names[0] for h in self.starts.shards() if h.run is None}
            self.updates.append({"step": self.observer.step} | describe_optimizer(optimizer, names))

    def begin_update(self) -> None:
        self.before_update()
        self.observer.graph.phase = Phase.UPDATE
        self.has_updated = True

    def before_write(self, local: Tensor, is_copy: bool) -> None:
        """An update with no optimizer shows as a write to a parameter that has a gradient."""
        gradients = self.gradients
        if self.observer.running or in_backward():
            return
        for shard in self.starts.shards_in(local) if gradients.arrived else ():
            if shard.names[0] not in gradients.seen_by_optimizer and not gradients.flat_gradients:
                self.begin_update()
                gradients.seen_by_optimizer.add(shard.names[0])
                with unobserved():
                    gradients.record_gradient(shard, True, is_copied_in=is_copy)

    def current_values(self, shard: LocalShard) -> tuple[Tensor, Tensor | None] | None:
        """The real values and their twin, if they are of the piece that was there at the start."""
        start, local = self.starts.by_name.get(shard.names[0]), local_part(shard.tensor).detach()
        if start is None or not has_values(local):
            return None
        real, twin = shard.cut(local), self.observer.twin(local)
        if as_real(real).numel() != len(start.keys):
            return None
        return real, None if twin is None else shard.cut(twin)

    def record_update(self, shard: LocalShard, own_runs_only: bool) -> None:
        start, values = self.starts.by_name.get(shard.names[0]), self.current_values(shard)
        if start is not None and values is not None:
            facts = {"inputs": sorted(self.observer.sources(local_part(shard.tensor)))}
            for run in self.gradients.own_runs[shard.names[0]] if own_runs_only else ():
                part = slice(run.first, run.first + run.count)
                real, twin = (None if t is None else t.reshape(-1)[part] for t in values)
                assert real is not None
                self.results.add("update", start, real, twin, facts, run.first)
            if not own_runs_only:
                self.results.add("update", start, *values, facts)
            start.sample = sample_of(values[0] if values[1] is None else values[1])
        elif start is not None:
            self.gradients.note_unread(shard.names[0], "update")

    def read_late_update(self, name: str) -> None:
        """Without twins, nothing shows that a collective was still bringing the new values."""
        shard, row = self.unused_updates.pop(name, (None, 0))
        with unobserved():
            if shard is not None and self.has_changed(shard):
                self.record_update(shard, own_runs_only=False)
                self.results.replace_with_last(row)

    def before_pass(self) -> None:
        # Only the shadow run sees a write that no optimizer makes.
        if self.gradients.arrived and not self.has_updated and not self.observer.has_twins:
            with unobserved():
                self.has_updated = any(map(self.has_changed, self.starts.shards()))
        if self.has_updated:
            self.end_step()
            self.observer.begin_step()
            self.starts.record_starts()
            with unobserved():
                self.starts.progress.begin_step(self.starts.shards())

    def end_capture(self) -> None:
        if not self.updates and not self.names.only:
            self.gradients.adopt(self.starts.outside.adopt_without_optimizer())
        self.end_step()
        if self.updates:
            self.idle = self.starts.progress.idle(
                self.starts.shards(), live_objects(torch.optim.Optimizer)
            )

    def end_step(self) -> None:
        shards, has_trained = self.starts.shards(), bool(self.gradients.arrived)
        is_gathered_late = any(gathers_late(module) for _, module in self.names.modules)
        with unobserved():
            self.gradients.record_the_rest(shards)
            has_updated = self.has_updated or (has_trained and any(map(self.has_changed, shards)))
            for shard in shards if has_updated else ():
                row = len(self.results.entries)
                self.record_update(shard, is_gathered_late and shard.is_trained)
                is_whole = not is_gathered_late and len(self.results.entries) > row
                if is_whole and not self.observer.has_twins:
                    self.unused_updates[shard.names[0]] = (shard, row)
            self.starts.kept.record(has_trained)
            self.starts.kept.record_input_gradients(self.starts.outside.inputs())
        self.starts.outside.forget_inputs()
        self.gradients.begin_step()
        self.has_updated = False

    def has_changed(self, shard: LocalShard) -> bool:
        """For an update that was not seen, such as p.data = p.data - rate * p.grad."""
        values = self.current_values(shard)
        return values is not None and not torch.equal(
            sample_of(values[0] if values[1] is None else values[1]),
            self.starts.by_name[shard.names[0]].sample,
        )

    def contents(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        results, tensors = self.results.contents()
        terms, term_tensors = self.gradients.terms.contents()
        manifest = {"unread": self.gradients.unread, "updates": self.updates, "idle": self.idle}
        return manifest | results | terms, tensors | term_tensors
