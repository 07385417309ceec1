"""The end results: parameters and buffers at the start, gradients, and updated parameters."""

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

from shardiff.compat import buffers_in, in_backward, parameters_in, storage_key, unobserved
from shardiff.format.schema import Phase
from shardiff.format.summaries import LARGEST_KEPT_WHOLE, keyed_sums, keys_of, margins_of
from shardiff.frameworks.accelerate import call_when_loaded
from shardiff.frameworks.dtensor import local_part, own_part, partial_sum_of, placement_of
from shardiff.frameworks.fsdp1 import is_flat_parameter
from shardiff.frameworks.local_shard import LocalShard
from shardiff.frameworks.megatron import gathers_late, given_gradient, has_scattered_gradient
from shardiff.record.flat_buffers import Run, find_runs
from shardiff.record.gradient_terms import TermRecorder
from shardiff.record.local_parameters import gradient_of, local_shards
from shardiff.record.names import Names, dotted
from shardiff.record.observer import Observer
from shardiff.record.optimizers import NONE_PENDING, Pending, describe_optimizer, pending_factors
from shardiff.tensors import as_real, dtype_name, has_values

SAMPLE = 4096


@dataclass
class Start:
    number: int
    keys: Tensor
    sample: Tensor  # of its latest values
    shape: torch.Size


@dataclass
class FlatGradient:
    """That of a tensor which the optimizer has and the model has not."""

    parameter: Tensor
    real: Tensor
    twin: Tensor | None
    facts: dict[str, Any]


def sample_of(values: Tensor) -> Tensor:
    flat = as_real(values).reshape(-1)
    return flat[:: len(flat) // SAMPLE + 1].to("cpu", torch.float64, copy=True).nan_to_num()


def narrowest_dtype(local: Tensor) -> torch.dtype:
    """That holds a sample of the values: a weight may have been rounded and widened again."""
    sample = as_real(local).reshape(-1)[:SAMPLE]
    if sample.is_floating_point() and sample.element_size() > 2:
        for dtype in (torch.bfloat16, torch.float16, torch.float32):
            if torch.equal(sample.to(dtype).to(sample.dtype), sample):
                return dtype
    return sample.dtype


def in_its_place(run: Tensor, first: int, shape: torch.Size) -> Tensor:
    """A run of a flat buffer in its parameter's shape, with zeros for the rest."""
    rest = shape.numel() - first - len(run)
    return (torch.nn.functional.pad(run, (first, rest)) if first or rest else run).view(shape)


class ParameterRecorder:
    """A step ends where a forward pass follows an update, or with the capture."""

    def __init__(self, names: Names, observer: Observer, cleanup: ExitStack) -> None:
        self.names, self.observer, self.cleanup = names, observer, cleanup
        self.before_update: Callable[[], None] = lambda: None
        self.entries: list[dict[str, Any]] = []
        self.sums: list[Tensor] = []
        self.margins: list[Tensor] = []
        self.terms = TermRecorder()
        self.tensors: dict[str, Tensor] = {}
        self.starts: dict[str, Start] = {}
        self.unread: list[dict[str, Any]] = []
        self.updates: list[dict[str, Any]] = []
        self.hooked: dict[int, Tensor] = {}
        self.loaded: WeakValueDictionary[str, Tensor] = WeakValueDictionary()
        self.by_storage: dict[int, list[LocalShard]] = {}
        # These belong to the step that is under way.
        self.arrived: dict[str, set[int]] = defaultdict(set)  # what fed each gradient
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
        self.cleanup.callback(register_optimizer_step_pre_hook(self.before_step).remove)
        self.observer.before_write = self.before_write

    def record_starts(self) -> None:
        self.by_storage.clear()
        for kind in ("parameter", "buffer"):
            for shard in local_shards(self.names, kind == "buffer"):
                if shard.names[0] not in self.starts and self.observer.step == 0:
                    self.record_start(shard, kind)
                if kind == "parameter" and has_values(local := local_part(shard.tensor)):
                    self.by_storage.setdefault(storage_key(local), []).append(shard)

    def record_start(self, shard: LocalShard, kind: str) -> None:
        with unobserved():
            local = local_part(shard.tensor)
            if not has_values(local):
                return
            self.observer.mark_start(local)
            values = shard.cut(local.detach())
            start = Start(len(self.entries), keys_of(values), sample_of(values), values.shape)
            self.starts |= dict.fromkeys(shard.names, start)
            facts: dict[str, Any] = {"names": shard.names, "module": shard.module}
            facts["holds"] = dtype_name(narrowest_dtype(values))
            if (placement := placement_of(shard.tensor)) is not None:
                facts["placement"] = placement
            self.add(kind, start, values, None, facts)
            gradient = gradient_of(shard)
            if gradient is not None and has_values(local := local_part(gradient)):
                self.observer.expect_writes(local)
                if local.any():
                    self.observer.mark_rounded(local, "a .grad from before the capture")

    def add(
        self,
        kind: str,
        start: Start,
        real: Tensor,
        twin: Tensor | None,
        facts: dict[str, Any],
        first: int = 0,
    ) -> None:
        count = as_real(real).numel()
        if count <= LARGEST_KEPT_WHOLE:
            whole = as_real(real if twin is None else twin).reshape(-1)
            self.tensors[f"/end/{len(self.entries)}"] = whole.to("cpu", torch.float64, copy=True)
        self.sums.append(keyed_sums(real, twin, start.keys[first : first + count]))
        entry = {"kind": kind, "start": start.number, "step": self.observer.step, "first": first}
        values = real if twin is None else twin
        if values.dim() == 1 and len(start.shape) > 1 and "absent" not in facts:
            values = in_its_place(values, first, start.shape)
        margins = margins_of(values) if values.dim() > 1 else None
        if margins is not None:
            entry["margins"] = list(values.shape)
            self.margins.append(margins)
        self.entries.append(
            entry | {"shape": list(real.shape), "dtype": dtype_name(real.dtype.to_real())} | facts
        )

    def before_forward(self, path: str, module: nn.Module, *_: Any) -> None:
        """FSDP, offloading and lazy layers have other parameters while they run."""
        if torch.is_grad_enabled():  # a hook would keep an offloaded weight in memory
            self.hook_parameters(path, module)
        for kind, tensors in (("parameter", parameters_in(module)), ("buffer", buffers_in(module))):
            for name, tensor in tensors.items():
                if tensor is not None and not is_flat_parameter(tensor):
                    self.note_in_use(path, name, tensor, kind)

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
        return shards

    def hook_parameters(self, path: str, module: nn.Module) -> None:
        for name, parameter in parameters_in(module).items():
            if parameter is None or nn.parameter.is_lazy(parameter) or not parameter.requires_grad:
                continue
            if id(parameter) not in self.hooked:
                self.hooked[id(parameter)] = parameter
                hook = parameter.register_hook(partial(self.note_arrival, dotted(path, name)))
                self.cleanup.callback(hook.remove)

    def note_arrival(self, name: str, gradient: Tensor | None) -> None:
        sources = self.arrived[name]
        with unobserved():
            if gradient is not None and has_values(local := local_part(gradient)):
                twin = self.observer.twin(local)
                sources |= self.observer.sources(local)
                if name in self.starts:
                    self.terms.add(name, self.observer.step, local if twin is None else twin)

    def note_unread(self, name: str, why: str) -> None:
        self.unread.append({"name": name, "step": self.observer.step, "why": why})

    def record_gradient(
        self, shard: LocalShard, is_stepped: bool, pending: Pending = NONE_PENDING
    ) -> None:
        """`is_stepped` is whether an update uses it."""
        name, gradient = shard.names[0], gradient_of(shard)
        if name not in self.starts:
            return
        start = self.starts[name]
        sources = {s for each in shard.names for s in self.arrived.get(each, ())}
        facts: dict[str, Any] = {"seen_by_optimizer": is_stepped, "arrived": sorted(sources)}
        if gradient is None:
            has_arrived = any(each in self.arrived for each in shard.names)
            if len(start.keys) and (has_arrived or (shard.tensor.is_meta and shard.is_trained)):
                self.note_unread(name, "freed")
            else:
                zeros = torch.zeros(1, device=start.keys.device).expand(len(start.keys))
                self.add("gradient", start, zeros, None, facts | {"absent": True})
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
        self.add("gradient", start, real, None if twin is None else shard.cut(twin), facts)

    def gradient_facts(self, local: Tensor, pending: Pending) -> dict[str, Any]:
        clip, unclipped = self.observer.clipping_of(local)
        facts = {
            "factor": pending.clip / pending.loss_scale,
            "clip": clip * (pending.clip or 1),
            "inputs": sorted(self.observer.sources(local)),
        }
        return facts if unclipped is None else facts | {"unclipped": sorted(unclipped)}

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
            shards = self.shards()
            for shard in shards:
                if id(shard.tensor) in stepped and shard.names[0] not in self.seen_by_optimizer:
                    self.seen_by_optimizer.add(shard.names[0])
                    self.record_gradient(shard, True, pending)
            known = held | {id(each.parameter) for each in self.flat_gradients}
            for parameter in stepped.values():
                if (
                    id(parameter) not in known
                    and (gradient := given_gradient(parameter)) is not None
                ):
                    self.keep_flat_gradient(parameter, gradient, pending)
            if not self.flat_gradients:
                self.record_other_gradients()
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

    def keep_flat_gradient(self, parameter: Tensor, gradient: Tensor, pending: Pending) -> None:
        local = local_part(gradient).detach()
        if has_values(local):
            twin = self.observer.twin(local)
            facts = {"seen_by_optimizer": True} | self.gradient_facts(local, pending)
            real, twin = local.flatten().clone(), None if twin is None else twin.flatten().clone()
            self.flat_gradients.append(FlatGradient(parameter, real, twin, facts))

    def before_write(self, storage: int) -> None:
        """An update with no optimizer shows as a write to a parameter that has a gradient."""
        if storage not in self.by_storage or self.observer.running or in_backward():
            return
        for shard in self.by_storage[storage]:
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
                    self.record_gradient(shard, True)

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
                self.add("gradient", self.starts[name], real, twin, facts, run.first)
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
                self.add("update", start, real, twin, facts, run.first)
            if not own_runs_only:
                self.add("update", start, *values, facts)
            start.sample = sample_of(values[0] if values[1] is None else values[1])
        elif start is not None:
            self.note_unread(shard.names[0], "update")

    def before_pass(self) -> None:
        if self.has_updated:
            self.end_step()
            self.observer.begin_step()
            self.record_starts()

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
                    self.record_update(shard, is_gathered_late and shard.is_trained)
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
        sums = {"/ends": torch.stack(self.sums)} if self.sums else {}
        sums |= {"/margins": torch.cat(self.margins)} if self.margins else {}
        terms, term_tensors = self.terms.contents()
        manifest = {"ends": self.entries, "unread": self.unread, "updates": self.updates}
        return manifest | terms, self.tensors | sums | term_tensors
