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

from shardiff.flat_buffers import Run, find_runs
from shardiff.frameworks.accelerate import call_when_loaded
from shardiff.frameworks.fsdp1 import is_flat_parameter
from shardiff.frameworks.megatron import gathers_late, given_gradient, has_scattered_gradient
from shardiff.holding import Holding
from shardiff.holdings import gradient_of, holdings_of, own_part, partial_sum_of
from shardiff.names import Names, dotted
from shardiff.observer import Observer
from shardiff.optimizers import NONE_PENDING, Pending, describe_optimizer, pending_factors
from shardiff.summaries import LARGEST_KEPT_WHOLE, keyed_sums, keys_of, margins_of
from shardiff.tensors import as_real, dtype_name, has_values, in_backward, local_part, unobserved
from shardiff.terms import TermRecorder

SAMPLE = 4096


@dataclass
class Start:
    number: int
    keys: Tensor
    sample: Tensor  # of its latest values


@dataclass
class NamelessGradient:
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


class EndRecorder:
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
        self.by_storage: dict[int, list[Holding]] = {}
        # These belong to the step that is under way.
        self.arrived: dict[str, set[int]] = defaultdict(set)  # what fed each gradient
        self.offered: set[str] = set()
        self.passed_over: set[str] = set()
        self.own_runs: dict[str, list[Run]] = defaultdict(list)  # that this rank updates
        self.nameless: list[NamelessGradient] = []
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
            for holding in holdings_of(self.names, kind == "buffer"):
                if holding.names[0] not in self.starts and self.observer.step == 0:
                    self.record_start(holding, kind)
                if kind == "parameter" and has_values(local := local_part(holding.tensor)):
                    self.by_storage.setdefault(local.untyped_storage()._cdata, []).append(holding)

    def record_start(self, holding: Holding, kind: str) -> None:
        with unobserved():
            local = local_part(holding.tensor)
            if not has_values(local):
                return
            self.observer.mark_start(local)
            values = holding.cut(local.detach())
            start = Start(len(self.entries), keys_of(values), sample_of(values))
            self.starts |= dict.fromkeys(holding.names, start)
            facts = {"names": holding.names, "module": holding.module}
            facts["holds"] = dtype_name(narrowest_dtype(values))
            self.add(kind, start, values, None, facts)
            gradient = gradient_of(holding)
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
        margins = margins_of(real if twin is None else twin) if real.dim() > 1 else None
        if margins is not None:
            entry["margins"] = True
            self.margins.append(margins)
        self.entries.append(
            entry | {"shape": list(real.shape), "dtype": dtype_name(real.dtype.to_real())} | facts
        )

    def before_forward(self, path: str, module: nn.Module, *_: Any) -> None:
        """FSDP, offloading and lazy layers have other parameters while they run."""
        if torch.is_grad_enabled():  # a hook would keep an offloaded weight in memory
            self.hook_parameters(path, module)
        for kind, tensors in (("parameter", module._parameters), ("buffer", module._buffers)):
            for name, tensor in tensors.items():
                if tensor is not None and not is_flat_parameter(tensor):
                    self.note_in_use(path, name, tensor, kind)

    def note_in_use(self, path: str, name: str, tensor: Tensor, kind: str = "parameter") -> None:
        """Takes the first values of a parameter that had none when the capture began."""
        is_new = dotted(path, name) not in self.starts and self.observer.step == 0
        if is_new and self.names.wants(path):
            self.record_start(Holding([dotted(path, name)], path, tensor), kind)
            self.loaded[dotted(path, name)] = tensor
        elif not tensor.is_meta and self.loaded.get(dotted(path, name), tensor) is not tensor:
            del self.loaded[dotted(path, name)]  # each copy gets only a part of the gradient

    def holdings(self) -> list[Holding]:
        """An offloaded parameter is a placeholder between calls. What was used may still exist."""
        holdings = holdings_of(self.names)
        for holding in holdings:
            if holding.tensor.is_meta:
                holding.tensor = self.loaded.get(holding.names[0], holding.tensor)
        return holdings

    def hook_parameters(self, path: str, module: nn.Module) -> None:
        for name, parameter in module._parameters.items():
            if parameter is None or nn.parameter.is_lazy(parameter) or not parameter.requires_grad:
                continue
            if id(parameter) not in self.hooked:
                self.hooked[id(parameter)] = parameter
                hook = parameter.register_hook(partial(self.note_arrival, dotted(path, name)))  # type: ignore[no-untyped-call]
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
        self, holding: Holding, offered: bool, pending: Pending = NONE_PENDING
    ) -> None:
        """`offered` is whether it is the gradient of an update."""
        name, gradient = holding.names[0], gradient_of(holding)
        if name not in self.starts:
            return
        start = self.starts[name]
        sources = {s for each in holding.names for s in self.arrived.get(each, ())}
        facts: dict[str, Any] = {"offered": offered, "sources": sorted(sources)}
        if gradient is None:
            has_arrived = any(each in self.arrived for each in holding.names)
            if len(start.keys) and (has_arrived or (holding.tensor.is_meta and holding.is_trained)):
                self.note_unread(name, "freed")
            else:
                zeros = torch.zeros(1, device=start.keys.device).expand(len(start.keys))
                self.add("gradient", start, zeros, None, facts | {"absent": True})
            return
        if has_scattered_gradient(holding.tensor):
            return self.note_unread(name, "scattered")
        local = local_part(gradient).detach()
        if local.is_sparse:
            local = local.to_dense()
            self.observer.mark_rounded(local, "a sparse gradient")
        if not has_values(local):
            return self.note_unread(name, "freed")
        part, twin = own_part(gradient, holding.tensor), self.observer.twin(local)
        real, twin = holding.cut(local[part]), None if twin is None else twin[part]
        if as_real(real).numel() != len(start.keys):
            return self.note_unread(name, "shape")
        ranks, factor = partial_sum_of(gradient)
        facts |= self.gradient_facts(local, pending)
        facts |= {"partial": ranks, "factor": factor * facts["factor"]}
        self.add("gradient", start, real, None if twin is None else holding.cut(twin), facts)

    def gradient_facts(self, local: Tensor, pending: Pending) -> dict[str, Any]:
        return {
            "factor": pending.clip / pending.loss_scale,
            "clip": self.observer.clip_factor(local) * (pending.clip or 1),
            "events": sorted(s for s in self.observer.sources(local) if s < 0),
        }

    def before_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> Any:
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            return self.offer_gradients(optimizer, kwargs)

        def closure_then_offer() -> Any:
            loss = closure()
            self.offer_gradients(optimizer, kwargs)
            return loss

        return args[:1], kwargs | {"closure": closure_then_offer}

    def offer_gradients(self, optimizer: torch.optim.Optimizer, options: dict[str, Any]) -> None:
        self.before_update()
        stepped = {id(p): p for group in optimizer.param_groups for p in group["params"]}
        held = {id(p) for _, module in self.names.modules for p in module._parameters.values()}
        with unobserved():
            pending = pending_factors(optimizer, options)
            holdings = self.holdings()
            for holding in holdings:
                if id(holding.tensor) in stepped and holding.names[0] not in self.offered:
                    self.offered.add(holding.names[0])
                    self.record_gradient(holding, True, pending)
            known = held | {id(each.parameter) for each in self.nameless}
            for parameter in stepped.values():
                if (
                    id(parameter) not in known
                    and (gradient := given_gradient(parameter)) is not None
                ):
                    self.keep_nameless(parameter, gradient, pending)
            if not self.nameless:
                self.pass_over_others()
            names = {id(h.tensor): h.names[0] for h in holdings if h.run is None}
            self.updates.append({"step": self.observer.step} | describe_optimizer(optimizer, names))
        self.has_updated = True

    def pass_over_others(self) -> None:
        """Another rank's optimizer may have them, or none. They will be cleared with the rest."""
        for holding in self.holdings():
            name = holding.names[0]
            if name not in self.offered and name not in self.passed_over:
                self.passed_over.add(name)
                if gradient_of(holding) is not None:
                    self.record_gradient(holding, False)

    def keep_nameless(self, parameter: Tensor, gradient: Tensor, pending: Pending) -> None:
        local = local_part(gradient).detach()
        if has_values(local):
            twin = self.observer.twin(local)
            facts = {"offered": True} | self.gradient_facts(local, pending)
            real, twin = local.flatten().clone(), None if twin is None else twin.flatten().clone()
            self.nameless.append(NamelessGradient(parameter, real, twin, facts))

    def before_write(self, storage: int) -> None:
        """An update with no optimizer shows as a write to a parameter that has a gradient."""
        if storage not in self.by_storage or self.observer.running or in_backward():
            return
        for holding in self.by_storage[storage]:
            if self.arrived and holding.names[0] not in self.offered and not self.nameless:
                self.before_update()
                self.offered.add(holding.names[0])
                self.has_updated = True
                with unobserved():
                    self.record_gradient(holding, True)

    def name_gradients(self, holdings: list[Holding]) -> bool:
        """Whether every nameless gradient was placed."""

        def flat_values(local: Tensor, holding: Holding | None = None) -> Tensor:
            twin = self.observer.twin(local)
            values = local.detach() if twin is None else twin
            return (holding.cut(values) if holding else values).reshape(-1)

        holdings = [h for h in holdings if h.names[0] in self.starts and h.is_trained]
        holdings = [h for h in holdings if h.names[0] not in self.offered]
        holdings = [h for h in holdings if has_values(local_part(h.tensor))]
        values = [flat_values(local_part(h.tensor), h) for h in holdings]
        for nameless in self.nameless:
            runs = find_runs(flat_values(local_part(nameless.parameter)), values)
            if runs is None:
                return False
            for run in runs:
                name, part = holdings[run.parameter].names[0], slice(run.position, None)
                real = nameless.real[part][: run.count]
                twin = None if nameless.twin is None else nameless.twin[part][: run.count]
                facts = nameless.facts | {"sources": sorted(self.arrived.get(name, ()))}
                self.add("gradient", self.starts[name], real, twin, facts, run.first)
                self.offered.add(name)
                self.own_runs[name].append(run)
        return True

    def current_values(self, holding: Holding) -> tuple[Tensor, Tensor | None] | None:
        """The real values and their twin, if they are of the piece that was there at the start."""
        start, local = self.starts.get(holding.names[0]), local_part(holding.tensor).detach()
        if start is None or not has_values(local):
            return None
        real, twin = holding.cut(local), self.observer.twin(local)
        if as_real(real).numel() != len(start.keys):
            return None
        return real, None if twin is None else holding.cut(twin)

    def record_update(self, holding: Holding, own_runs_only: bool) -> None:
        start, values = self.starts.get(holding.names[0]), self.current_values(holding)
        if start is not None and values is not None:
            for run in self.own_runs[holding.names[0]] if own_runs_only else ():
                part = slice(run.first, run.first + run.count)
                real, twin = (None if t is None else t.reshape(-1)[part] for t in values)
                assert real is not None
                self.add("update", start, real, twin, {}, run.first)
            if not own_runs_only:
                self.add("update", start, *values, {})
            start.sample = sample_of(values[0] if values[1] is None else values[1])
        elif start is not None:
            self.note_unread(holding.names[0], "update")

    def before_pass(self) -> None:
        if self.has_updated:
            self.end_step()
            self.observer.begin_step()
            self.record_starts()

    def end_step(self) -> None:
        holdings = self.holdings()
        is_gathered_late = any(gathers_late(module) for _, module in self.names.modules)
        with unobserved():
            placed = self.name_gradients(holdings) if self.nameless else True
            has_updated = self.has_updated or (
                self.arrived and any(map(self.has_changed, holdings))
            )
            for holding in holdings:
                if self.arrived and holding.names[0] not in self.offered:
                    if not placed:
                        self.note_unread(holding.names[0], "flat")
                    elif not self.nameless and holding.names[0] not in self.passed_over:
                        self.record_gradient(holding, False)
                if has_updated:
                    self.record_update(holding, is_gathered_late and holding.is_trained)
        self.arrived.clear()
        self.offered.clear()
        self.passed_over.clear()
        self.own_runs.clear()
        self.nameless.clear()
        self.has_updated = False

    def has_changed(self, holding: Holding) -> bool:
        """For an update that was not seen, such as p.data = p.data - rate * p.grad."""
        values = self.current_values(holding)
        return values is not None and not torch.equal(
            sample_of(values[0] if values[1] is None else values[1]),
            self.starts[holding.names[0]].sample,
        )

    def contents(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        sums = {"/ends": torch.stack(self.sums)} if self.sums else {}
        sums |= {"/margins": torch.cat(self.margins)} if self.margins else {}
        terms, term_tensors = self.terms.contents()
        manifest = {"ends": self.entries, "unread": self.unread, "updates": self.updates}
        return manifest | terms, self.tensors | sums | term_tensors
