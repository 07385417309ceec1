"""Records each gradient as an optimizer gets it, also in a flat tensor without names."""

from __future__ import annotations

from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardiff.compat import (
    parameters_in,
    unobserved,
)
from shardiff.frameworks.dtensor import local_part, own_part, partial_sum_of
from shardiff.frameworks.local_shard import LocalShard
from shardiff.frameworks.megatron import given_gradient, has_scattered_gradient
from shardiff.record.end_results import narrowest_dtype
from shardiff.record.flat_buffers import Run, find_runs
from shardiff.record.gradient_terms import TermRecorder
from shardiff.record.local_parameters import gradient_of
from shardiff.record.names import dotted
from shardiff.record.optimizers import NONE_PENDING, Pending, pending_factors
from shardiff.record.parameter_starts import StartRecorder
from shardiff.tensors import as_real, dtype_name, has_values


@dataclass
class FlatGradient:
    """That of a tensor which the optimizer has and the model has not."""

    parameter: Tensor
    real: Tensor
    twin: Tensor | None
    facts: dict[str, Any]


class GradientRecorder:
    def __init__(self, starts: StartRecorder, cleanup: ExitStack) -> None:
        self.starts, self.cleanup = starts, cleanup
        self.names, self.observer, self.results = starts.names, starts.observer, starts.results
        self.terms = TermRecorder()
        self.unread: list[dict[str, Any]] = []
        self.hooked: dict[int, Tensor] = {}
        self.begin_step()

    def begin_step(self) -> None:
        self.arrived: dict[str, set[int]] = defaultdict(set)  # what fed each gradient
        self.arrived_outside: dict[int, set[int]] = defaultdict(set)  # by id, until it has a name
        self.seen_by_optimizer: set[str] = set()
        self.not_in_optimizer: set[str] = set()
        self.own_runs: dict[str, list[Run]] = defaultdict(list)  # that this rank updates
        self.flat_gradients: list[FlatGradient] = []

    def is_of_the_model(self, leaf: Tensor) -> bool:
        return id(leaf) in self.hooked or any(leaf is each for each in self.starts.loaded.values())

    def hook_parameters(self, path: str, module: nn.Module) -> None:
        for name, parameter in parameters_in(module).items():
            if parameter is None or nn.parameter.is_lazy(parameter) or not parameter.requires_grad:
                continue
            if id(parameter) not in self.hooked:
                self.hooked[id(parameter)] = parameter
                hook = parameter.register_hook(partial(self.note_arrival, dotted(path, name)))
                self.cleanup.callback(hook.remove)

    def hook_outside(self, leaf: Tensor) -> None:
        def note(gradient: Tensor | None) -> None:
            with unobserved():
                if gradient is not None and has_values(local := local_part(gradient)):
                    self.arrived_outside[key] |= self.observer.sources(local)

        key = id(leaf)
        self.cleanup.callback(leaf.register_hook(note).remove)  # type: ignore[no-untyped-call]

    def adopt(self, shards: list[LocalShard]) -> None:
        """Call before anything has changed them."""
        for shard in shards:
            name, tensor = shard.names[0], shard.tensor
            self.starts.record_start(shard, "parameter", is_late=True)
            self.arrived[name] |= self.arrived_outside[id(tensor)]
            self.hooked[id(tensor)] = tensor
            self.cleanup.callback(tensor.register_hook(partial(self.note_arrival, name)).remove)  # type: ignore[no-untyped-call]

    def note_arrival(self, name: str, gradient: Tensor | None) -> None:
        sources = self.arrived[name]
        with unobserved():
            if gradient is not None and has_values(local := local_part(gradient)):
                twin = self.observer.twin(local)
                sources |= self.observer.sources(local)
                self.starts.progress.note_gradient(name, local)
                if name in self.starts.by_name:
                    self.terms.add(name, self.observer.step, local if twin is None else twin)

    def note_unread(self, name: str, why: str) -> None:
        self.unread.append({"name": name, "step": self.observer.step, "why": why})

    def record_gradient(
        self,
        shard: LocalShard,
        is_stepped: bool,
        pending: Pending = NONE_PENDING,
        is_copied_in: bool = False,
    ) -> None:
        """`is_stepped` is whether an update uses it, which `is_copied_in` if made elsewhere."""
        name, gradient = shard.names[0], gradient_of(shard)
        if name not in self.starts.by_name:
            return
        start = self.starts.by_name[name]
        sources = {s for each in shard.names for s in self.arrived.get(each, ())}
        facts: dict[str, Any] = {"seen_by_optimizer": is_stepped, "arrived": sorted(sources)}
        if is_stepped and not is_copied_in:
            facts["stepped_in"] = dtype_name(shard.tensor.dtype.to_real())
        if gradient is None:
            has_arrived = any(each in self.arrived for each in shard.names)
            if len(start.keys) and (has_arrived or (shard.tensor.is_meta and shard.is_trained)):
                self.note_unread(name, "freed")
            else:
                zeros = torch.zeros(1, device=start.keys.device).expand(len(start.keys))
                self.results.add("gradient", start, zeros, None, facts | {"absent": True})
            return
        if has_scattered_gradient(shard.tensor):
            return self.note_unread(name, "scattered")
        local = local_part(gradient).detach()
        if local.is_sparse:
            local = local.to_dense()
            self.observer.mark_rounded(local, "a sparse gradient")
        if not has_values(local):
            return self.note_unread(name, "freed")
        part, twin = own_part(gradient, shard.tensor), self.observer.twin(local)
        real, twin = shard.cut(local[part]), None if twin is None else twin[part]
        if as_real(real).numel() != len(start.keys):
            return self.note_unread(name, "shape")
        ranks, factor = partial_sum_of(gradient)
        facts |= self.gradient_facts(local, pending)
        facts |= {"partial": ranks, "factor": factor * facts["factor"]}
        self.results.add("gradient", start, real, None if twin is None else shard.cut(twin), facts)

    def gradient_facts(self, local: Tensor, pending: Pending) -> dict[str, Any]:
        clipping = self.observer.clipping_of(local)
        facts: dict[str, Any] = {
            "factor": pending.clip / pending.loss_scale,
            "clip": clipping.factor * (pending.clip or 1),
            "inputs": sorted(self.observer.sources(local)),
        }
        if clipping.in_python or pending.clip != 1:
            facts["clipped_in_python"] = True
        if clipping.unclipped is not None:
            facts["unclipped"] = sorted(clipping.unclipped)
        return facts

    def record_stepped(self, optimizer: torch.optim.Optimizer, options: dict[str, Any]) -> None:
        """`options` are the keyword arguments of step()."""
        stepped = {id(p): p for group in optimizer.param_groups for p in group["params"]}
        held = {id(p) for _, module in self.names.modules for p in parameters_in(module).values()}
        pending, outside = pending_factors(optimizer, options), self.starts.outside
        if not self.names.only:
            self.adopt(outside.adopt(lambda t: id(t) in stepped and id(t) not in held))
        for shard in self.starts.shards():
            if id(shard.tensor) in stepped and shard.names[0] not in self.seen_by_optimizer:
                self.seen_by_optimizer.add(shard.names[0])
                self.record_gradient(shard, True, pending)
        known = held | {id(each.parameter) for each in self.flat_gradients}
        known |= outside.leaves.keys() | self.hooked.keys()
        for parameter in stepped.values():
            if id(parameter) not in known and (gradient := given_gradient(parameter)) is not None:
                self.keep_flat_gradient(parameter, gradient, pending)
        if not self.flat_gradients:
            self.record_other_gradients()

    def record_other_gradients(self) -> None:
        """Another rank's optimizer may have them, or none. They will be cleared with the rest."""
        for shard in self.starts.shards():
            name = shard.names[0]
            if name not in self.seen_by_optimizer and name not in self.not_in_optimizer:
                self.not_in_optimizer.add(name)
                if gradient_of(shard) is not None:
                    self.record_gradient(shard, False)

    def precision_of(self, master: Tensor) -> torch.dtype:
        """One that has been updated and still fits 16 bits was rounded since."""
        if not self.starts.progress.has_moved(master) or not has_values(
            local := local_part(master)
        ):
            return master.dtype.to_real()
        narrow = narrowest_dtype(local.detach())
        fits = narrow != local.dtype and local.to(narrow).to(local.dtype).equal(local)
        return narrow if fits else master.dtype.to_real()

    def keep_flat_gradient(self, parameter: Tensor, gradient: Tensor, pending: Pending) -> None:
        local = local_part(gradient).detach()
        if has_values(local):
            twin = self.observer.twin(local)
            facts = {
                "seen_by_optimizer": True,
                "stepped_in": dtype_name(self.precision_of(parameter)),
            }
            facts |= self.gradient_facts(local, pending)
            real, twin = local.flatten().clone(), None if twin is None else twin.flatten().clone()
            self.flat_gradients.append(FlatGradient(parameter, real, twin, facts))

    def name_gradients(self, shards: list[LocalShard]) -> bool:
        """Whether the parameters were found in every flat gradient."""

        def flat_values(local: Tensor, shard: LocalShard | None = None) -> Tensor:
            twin = self.observer.twin(local)
            values = local.detach() if twin is None else twin
            return (shard.cut(values) if shard else values).reshape(-1)

        shards = [h for h in shards if h.names[0] in self.starts.by_name and h.is_trained]
        shards = [h for h in shards if h.names[0] not in self.seen_by_optimizer]
        shards = [h for h in shards if has_values(local_part(h.tensor))]
        values = [flat_values(local_part(h.tensor), h) for h in shards]
        for flat in self.flat_gradients:
            runs = find_runs(flat_values(local_part(flat.parameter)), values)
            if runs is None:
                return False
            for run in runs:
                name, part = shards[run.parameter].names[0], slice(run.position, None)
                real = flat.real[part][: run.count]
                twin = None if flat.twin is None else flat.twin[part][: run.count]
                facts = flat.facts | {"arrived": sorted(self.arrived.get(name, ()))}
                self.results.add(
                    "gradient", self.starts.by_name[name], real, twin, facts, run.first
                )
                self.seen_by_optimizer.add(name)
                self.own_runs[name].append(run)
        return True

    def record_the_rest(self, shards: list[LocalShard]) -> None:
        """At a step's end: those in flat tensors, and those that no optimizer has had."""
        placed = self.name_gradients(shards) if self.flat_gradients else True
        for shard in shards:
            if self.arrived and shard.names[0] not in self.seen_by_optimizer:
                if not placed:
                    self.note_unread(shard.names[0], "flat")
                elif not self.flat_gradients and shard.names[0] not in self.not_in_optimizer:
                    self.record_gradient(shard, False)
        if not placed and not self.unread and not self.names.only:
            self.note_unread("", "flat")
