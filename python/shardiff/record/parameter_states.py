"""Finds each parameter at the start, its gradient as an optimizer gets it, and its update."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from shardiff.compat import (
    buffers_in,
    in_backward,
    parameters_in,
    storage_key,
    unobserved,
    write_count,
)
from shardiff.format.schema import Phase
from shardiff.frameworks.accelerate import call_when_loaded
from shardiff.frameworks.dtensor import local_part, own_part, partial_sum_of, placement_of
from shardiff.frameworks.fsdp1 import is_flat_parameter
from shardiff.frameworks.local_shard import LocalShard
from shardiff.frameworks.megatron import gathers_late, given_gradient, has_scattered_gradient
from shardiff.record.end_results import EndResults, Start, narrowest_dtype, sample_of
from shardiff.record.flat_buffers import Run, find_runs
from shardiff.record.gradient_terms import TermRecorder
from shardiff.record.kept_tensors import KeptTensors
from shardiff.record.local_parameters import gradient_of, local_shards
from shardiff.record.names import Names, dotted
from shardiff.record.observer import SEVERAL_PARAMETERS, Observer
from shardiff.record.optimizers import NONE_PENDING, Pending, describe_optimizer, pending_factors
from shardiff.record.outside_parameters import OutsideParameters, live_objects
from shardiff.record.progress import TrainingProgress
from shardiff.tensors import as_real, dtype_name, has_values

MOST_BROADCASTS = 4  # that are noted for a vector of zeros


@dataclass
class FlatGradient:
    """That of a tensor which the optimizer has and the model has not."""

    parameter: Tensor
    real: Tensor
    twin: Tensor | None
    facts: dict[str, Any]


class ParameterRecorder:
    """A step ends where a forward pass follows an update, or with the capture."""

    def __init__(self, names: Names, observer: Observer, cleanup: ExitStack) -> None:
        self.names, self.observer, self.cleanup = names, observer, cleanup
        self.before_update: Callable[[], None] = lambda: None
        self.results = EndResults(observer)
        self.terms = TermRecorder()
        self.outside = OutsideParameters(names.modules[0][1])
        self.progress = TrainingProgress()
        self.kept = KeptTensors(names, observer, self.results)
        self.idle: list[str] = []
        self.starts: dict[str, Start] = {}
        self.unread: list[dict[str, Any]] = []
        self.updates: list[dict[str, Any]] = []
        self.hooked: dict[int, Tensor] = {}
        self.step_hooks: dict[int, RemovableHandle] = {}  # by the optimizer's id
        self.unused_updates: dict[str, tuple[LocalShard, int]] = {}  # with their rows
        self.loaded: WeakValueDictionary[str, Tensor] = WeakValueDictionary()
        self.by_storage: dict[int, list[LocalShard]] = {}
        # These belong to the step that is under way.
        self.arrived: dict[str, set[int]] = defaultdict(set)  # what fed each gradient
        self.arrived_outside: dict[int, set[int]] = defaultdict(set)  # by id, until it has a name
        self.seen_by_optimizer: set[str] = set()
        self.not_in_optimizer: set[str] = set()
        self.own_runs: dict[str, list[Run]] = defaultdict(list)  # that this rank updates
        self.flat_gradients: list[FlatGradient] = []
        self.has_updated = False

    def watch(self) -> None:
        self.record_starts()
        for name, module in self.names.distinct_modules():
            hook = module.register_forward_pre_hook(partial(self.before_forward, name))
            self.cleanup.callback(hook.remove)
            self.hook_parameters(name, module)
            call_when_loaded(module, partial(self.before_forward, name, module), self.cleanup)
        self.cleanup.callback(register_optimizer_step_pre_hook(self.hook_optimizer).remove)
        self.cleanup.callback(lambda: [hook.remove() for hook in self.step_hooks.values()])
        self.outside.watch(lambda leaf: id(leaf) in self.hooked, self.hook_outside, self.cleanup)
        self.observer.before_write = self.before_write
        self.observer.parameter_at = self.parameter_at
        self.observer.note_broadcast = self.note_broadcast

    def record_starts(self) -> None:
        self.by_storage.clear()
        for kind in ("parameter", "buffer"):
            outside = self.outside.shards if kind == "parameter" else []
            for shard in local_shards(self.names, kind == "buffer") + outside:
                if shard.names[0] not in self.starts and self.observer.step == 0:
                    self.record_start(shard, kind)
                if kind == "parameter" and has_values(local := local_part(shard.tensor)):
                    self.by_storage.setdefault(storage_key(local), []).append(shard)

    def record_start(self, shard: LocalShard, kind: str, is_late: bool = False) -> None:
        with unobserved():
            local = local_part(shard.tensor)
            if not has_values(local):
                return
            self.observer.mark_start(local)
            values = shard.cut(local.detach())
            start = self.results.new_start(values)
            self.starts |= dict.fromkeys(shard.names, start)
            facts: dict[str, Any] = {"names": shard.names, "module": shard.module}
            facts["writes"] = write_count(shard.tensor)
            facts["holds"] = dtype_name(narrowest_dtype(values))
            if (placement := placement_of(shard.tensor)) is not None:
                facts["placement"] = placement
            self.results.add(kind, start, values, None, facts)
            if kind == "buffer":
                self.kept.note_start(shard.names[0], start)
            self.progress.note_start(shard, start.is_zero)
            gradient = gradient_of(shard)
            if not is_late and gradient is not None and has_values(local := local_part(gradient)):
                self.observer.expect_writes(local)
                if local.any():
                    self.observer.mark_rounded(local, "a .grad from before the capture")

    def shards_in(self, local: Tensor) -> list[LocalShard]:
        """Those in its storage. After `p.data = ...`, another may have that address."""
        storage = storage_key(local)
        shards = self.by_storage.get(storage, ())
        return [shard for shard in shards if storage_key(local_part(shard.tensor)) == storage]

    def parameter_at(self, local: Tensor) -> str | None:
        if storage_key(local) not in self.by_storage:
            return None
        for shard in self.shards_in(local):
            own = local_part(shard.tensor)
            first = int(local.storage_offset() - own.storage_offset())
            if shard.run is None and 0 <= first <= own.numel() - local.numel():
                return shard.names[0]
        return SEVERAL_PARAMETERS if self.shards_in(local) else None

    def note_broadcast(self, name: str, node: int) -> None:
        """A zero bias is the same however many ranks add it, so only the graph can tell."""
        if name in self.starts and self.starts[name].is_zero and self.observer.step == 0:
            nodes = self.results.entries[self.starts[name].number].setdefault("broadcast_in", [])
            nodes += [node] * (len(nodes) < MOST_BROADCASTS)

    def before_forward(self, path: str, module: nn.Module, *_: Any) -> None:
        """FSDP, offloading and lazy layers have other parameters while they run."""
        if torch.is_grad_enabled():  # a hook would keep an offloaded weight in memory
            self.hook_parameters(path, module)
        for kind, tensors in (("parameter", parameters_in(module)), ("buffer", buffers_in(module))):
            for name, tensor in tensors.items():
                if tensor is not None and not is_flat_parameter(tensor):
                    self.note_in_use(path, name, tensor, kind)
                    self.read_late_update(dotted(path, name))

    def read_late_update(self, name: str) -> None:
        """Without twins, nothing shows that a collective was still bringing the new values."""
        shard, row = self.unused_updates.pop(name, (None, 0))
        with unobserved():
            if shard is not None and self.has_changed(shard):
                self.record_update(shard, own_runs_only=False)
                self.results.replace_with_last(row)

    def note_in_use(self, path: str, name: str, tensor: Tensor, kind: str = "parameter") -> None:
        """Takes the first values of a parameter that had none when the capture began."""
        is_new = dotted(path, name) not in self.starts and self.observer.step == 0
        if is_new and self.names.wants(path):
            self.record_start(LocalShard([dotted(path, name)], path, tensor), kind)
            self.loaded[dotted(path, name)] = tensor
        elif not tensor.is_meta and self.loaded.get(dotted(path, name), tensor) is not tensor:
            del self.loaded[dotted(path, name)]  # each copy gets only a part of the gradient

    def shards(self) -> list[LocalShard]:
        """An offloaded parameter is a placeholder between calls. What was used may still exist."""
        shards = local_shards(self.names)
        for shard in shards:
            if shard.tensor.is_meta:
                shard.tensor = self.loaded.get(shard.names[0], shard.tensor)
        return shards + self.outside.shards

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
            self.record_start(shard, "parameter", is_late=True)
            self.arrived[name] |= self.arrived_outside[id(tensor)]
            self.hooked[id(tensor)] = tensor
            self.cleanup.callback(tensor.register_hook(partial(self.note_arrival, name)).remove)  # type: ignore[no-untyped-call]

    def note_arrival(self, name: str, gradient: Tensor | None) -> None:
        sources = self.arrived[name]
        with unobserved():
            if gradient is not None and has_values(local := local_part(gradient)):
                twin = self.observer.twin(local)
                sources |= self.observer.sources(local)
                self.progress.note_gradient(name, local)
                if name in self.starts:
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
        if name not in self.starts:
            return
        start = self.starts[name]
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

    def hook_optimizer(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        """Its own hooks run after the global ones, and may still reduce or clip the gradients."""
        if (earlier := self.step_hooks.pop(id(optimizer), None)) is not None:
            earlier.remove()
        self.step_hooks[id(optimizer)] = optimizer.register_step_pre_hook(self.before_step)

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
        self.before_update()
        self.observer.graph.phase = Phase.UPDATE
        stepped = {id(p): p for group in optimizer.param_groups for p in group["params"]}
        held = {id(p) for _, module in self.names.modules for p in parameters_in(module).values()}
        with unobserved():
            pending = pending_factors(optimizer, options)
            if not self.names.only:
                self.adopt(self.outside.adopt(lambda t: id(t) in stepped and id(t) not in held))
            shards = self.shards()
            for shard in shards:
                if id(shard.tensor) in stepped and shard.names[0] not in self.seen_by_optimizer:
                    self.seen_by_optimizer.add(shard.names[0])
                    self.record_gradient(shard, True, pending)
            known = held | {id(each.parameter) for each in self.flat_gradients}
            known |= self.outside.leaves.keys() | self.hooked.keys()
            for parameter in stepped.values():
                if (
                    id(parameter) not in known
                    and (gradient := given_gradient(parameter)) is not None
                ):
                    self.keep_flat_gradient(parameter, gradient, pending)
            if not self.flat_gradients:
                self.record_other_gradients()
            self.progress.note_step(optimizer)
            names = {id(h.tensor): h.names[0] for h in shards if h.run is None}
            self.updates.append({"step": self.observer.step} | describe_optimizer(optimizer, names))
        self.has_updated = True

    def record_other_gradients(self) -> None:
        """Another rank's optimizer may have them, or none. They will be cleared with the rest."""
        for shard in self.shards():
            name = shard.names[0]
            if name not in self.seen_by_optimizer and name not in self.not_in_optimizer:
                self.not_in_optimizer.add(name)
                if gradient_of(shard) is not None:
                    self.record_gradient(shard, False)

    def precision_of(self, master: Tensor) -> torch.dtype:
        """One that has been updated and still fits 16 bits was rounded since."""
        if not self.progress.has_moved(master) or not has_values(local := local_part(master)):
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

    def before_write(self, local: Tensor, is_copy: bool) -> None:
        """An update with no optimizer shows as a write to a parameter that has a gradient."""
        if self.observer.running or in_backward():
            return
        for shard in self.shards_in(local):
            if (
                self.arrived
                and shard.names[0] not in self.seen_by_optimizer
                and not self.flat_gradients
            ):
                self.before_update()
                self.observer.graph.phase = Phase.UPDATE
                self.seen_by_optimizer.add(shard.names[0])
                self.has_updated = True
                with unobserved():
                    self.record_gradient(shard, True, is_copied_in=is_copy)

    def name_gradients(self, shards: list[LocalShard]) -> bool:
        """Whether the parameters were found in every flat gradient."""

        def flat_values(local: Tensor, shard: LocalShard | None = None) -> Tensor:
            twin = self.observer.twin(local)
            values = local.detach() if twin is None else twin
            return (shard.cut(values) if shard else values).reshape(-1)

        shards = [h for h in shards if h.names[0] in self.starts and h.is_trained]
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
                self.results.add("gradient", self.starts[name], real, twin, facts, run.first)
                self.seen_by_optimizer.add(name)
                self.own_runs[name].append(run)
        return True

    def current_values(self, shard: LocalShard) -> tuple[Tensor, Tensor | None] | None:
        """The real values and their twin, if they are of the piece that was there at the start."""
        start, local = self.starts.get(shard.names[0]), local_part(shard.tensor).detach()
        if start is None or not has_values(local):
            return None
        real, twin = shard.cut(local), self.observer.twin(local)
        if as_real(real).numel() != len(start.keys):
            return None
        return real, None if twin is None else shard.cut(twin)

    def record_update(self, shard: LocalShard, own_runs_only: bool) -> None:
        start, values = self.starts.get(shard.names[0]), self.current_values(shard)
        if start is not None and values is not None:
            facts = {"inputs": sorted(self.observer.sources(local_part(shard.tensor)))}
            for run in self.own_runs[shard.names[0]] if own_runs_only else ():
                part = slice(run.first, run.first + run.count)
                real, twin = (None if t is None else t.reshape(-1)[part] for t in values)
                assert real is not None
                self.results.add("update", start, real, twin, facts, run.first)
            if not own_runs_only:
                self.results.add("update", start, *values, facts)
            start.sample = sample_of(values[0] if values[1] is None else values[1])
        elif start is not None:
            self.note_unread(shard.names[0], "update")

    def before_pass(self) -> None:
        # Only the shadow run sees a write that no optimizer makes.
        if self.arrived and not self.has_updated and not self.observer.has_twins:
            with unobserved():
                self.has_updated = any(map(self.has_changed, self.shards()))
        if self.has_updated:
            self.end_step()
            self.observer.begin_step()
            self.record_starts()
            with unobserved():
                self.progress.begin_step(self.shards())

    def end_capture(self) -> None:
        if not self.updates and not self.names.only:
            self.adopt(self.outside.adopt_without_optimizer())
        self.end_step()
        if self.updates:
            self.idle = self.progress.idle(self.shards(), live_objects(torch.optim.Optimizer))

    def end_step(self) -> None:
        shards = self.shards()
        is_gathered_late = any(gathers_late(module) for _, module in self.names.modules)
        with unobserved():
            placed = self.name_gradients(shards) if self.flat_gradients else True
            has_updated = self.has_updated or (self.arrived and any(map(self.has_changed, shards)))
            for shard in shards:
                if self.arrived and shard.names[0] not in self.seen_by_optimizer:
                    if not placed:
                        self.note_unread(shard.names[0], "flat")
                    elif not self.flat_gradients and shard.names[0] not in self.not_in_optimizer:
                        self.record_gradient(shard, False)
                if has_updated:
                    row = len(self.results.entries)
                    self.record_update(shard, is_gathered_late and shard.is_trained)
                    is_whole = not is_gathered_late and len(self.results.entries) > row
                    if is_whole and not self.observer.has_twins:
                        self.unused_updates[shard.names[0]] = (shard, row)
            if not placed and not self.unread and not self.names.only:
                self.note_unread("", "flat")
            self.kept.record(has_trained=bool(self.arrived))
            self.kept.record_input_gradients(self.outside.inputs())
        self.outside.forget_inputs()
        self.arrived_outside.clear()
        self.arrived.clear()
        self.seen_by_optimizer.clear()
        self.not_in_optimizer.clear()
        self.own_runs.clear()
        self.flat_gradients.clear()
        self.has_updated = False

    def has_changed(self, shard: LocalShard) -> bool:
        """For an update that was not seen, such as p.data = p.data - rate * p.grad."""
        values = self.current_values(shard)
        return values is not None and not torch.equal(
            sample_of(values[0] if values[1] is None else values[1]),
            self.starts[shard.names[0]].sample,
        )

    def contents(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        results, tensors = self.results.contents()
        terms, term_tensors = self.terms.contents()
        manifest = {"unread": self.unread, "updates": self.updates, "idle": self.idle}
        return manifest | results | terms, tensors | term_tensors
