"""The probes of a capture: of the real values, and of their twins."""

from __future__ import annotations

import inspect
import uuid
from bisect import bisect_right
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from shardiff.compat import autograd_number, next_autograd_number, unobserved
from shardiff.format.schema import NO_CALL
from shardiff.frameworks.dtensor import local_part
from shardiff.plain.clock import Clock
from shardiff.plain.probes import MAY_BE_MASKED, Key, Prober, random_states
from shardiff.plain.sketches import sketch_of
from shardiff.record.recorder import Capture
from shardiff.tensors import as_real, dtype_name, has_values, is_float, named_tensors

HELPERS_NOTE = (
    "Compiled functions that return only integers ran eagerly. Their kernels are untested."
)


def module_in(function: Any) -> nn.Module | None:
    """If that is what was compiled."""
    unwrapped = inspect.unwrap(function)
    found = (getattr(function, "__self__", None), unwrapped, getattr(unwrapped, "__self__", None))
    return next((each for each in found if isinstance(each, nn.Module)), None)


class CapturedProbes(Prober):
    """It takes none until capturing has changed the program."""

    def __init__(self, clock: Clock, capture: Capture, eager_until: int) -> None:
        super().__init__(clock)
        self.capture, self.observer, self.eager_until = capture, capture.observer, eager_until
        self.entries: dict[Key, dict[str, Any]] = {}
        self.sketches: dict[Key, Tensor] = {}
        self.random_states: dict[str, Tensor] = {}
        self.regions: list[dict[str, Any]] = []
        # Where each region's autograd nodes begin and end. The capture may begin inside one.
        self.bounds = [0] * clock.is_in_region
        self.first_node = self.first_call = self.last_tick = 0
        self.earlier_draws = self.count_draws()

    def count_draws(self) -> int:
        return sum(event.count for event in self.observer.events if event.kind == "random")

    def add(self, key: Key, local: Tensor, region: int) -> None:
        twin = self.observer.twin(local)
        both = (local if twin is None else twin, local)
        sketches = torch.stack([sketch_of(each, key[1] in MAY_BE_MASKED) for each in both])
        self.sketches[key] = sketches + self.sketches.get(key, 0)
        if key not in self.entries:
            # One that belongs to no region is given the latest.
            region = region if region >= 0 else (len(self.bounds) - 1) // 2
            self.entries[key] = dict(zip(("tick", "kind", "name"), key, strict=True))
            self.entries[key] |= {"step": self.observer.step, "region": region, "count": 0}
        self.entries[key]["count"] += as_real(local).numel()
        self.entries[key]["dtype"] = dtype_name(local.dtype.to_real())

    def is_written(self, argument: str, local: Tensor) -> bool:
        in_region = len(self.bounds) % 2 == 1
        return in_region and self.observer.last_write(local) >= self.first_node

    def kind_of_state(self, name: str, local: Tensor, is_first: bool) -> str | None:
        return "state" if self.is_written(name, local) else "weight" if is_first else None

    def enter_region(self) -> None:
        self.bounds.append(next_autograd_number())
        self.first_node, self.first_call = len(self.observer.graph), len(self.capture.calls.calls)
        self.earlier_draws = self.count_draws()

    def leave_region(self, function: Any, arguments: Any, result: Any) -> None:
        module = module_in(function)
        is_called = module is not None and len(self.capture.calls.calls) > self.first_call
        name = getattr(function, "__qualname__", "") if module is None else type(module).__name__
        self.regions.append({"name": name, "stack": self.observer.graph.here()[0]})
        self.regions[-1]["call"] = self.first_call if is_called else NO_CALL
        self.regions[-1]["draws"] = self.count_draws() > self.earlier_draws
        if self.is_index_helper(arguments, result):
            notes = self.capture.layers.notes
            notes += [HELPERS_NOTE] * (HELPERS_NOTE not in notes)
        else:
            self.observer.event("compiled", "torch.compile")
            with unobserved():
                self.take_region(arguments, result)
                for device, state in random_states().items():
                    self.random_states[f"/random_state/{self.clock.now}/{device}"] = state
            self.last_tick = self.clock.now
        self.bounds.append(next_autograd_number())

    def is_index_helper(self, arguments: Any, result: Any) -> bool:
        """An engine has these even in its eager mode, and batches otherwise in each run."""
        if torch.is_grad_enabled() or len(self.capture.calls.calls) > self.first_call:
            return False
        given = [local_part(tensor) for _, tensor in named_tensors(arguments)]
        results = [tensor for _, tensor in named_tensors(result)]
        writes = any(has_values(local) and self.is_written("", local) for local in given)
        return bool(results) and not writes and not any(map(is_float, results))

    def region_of(self, node: Any, downstream: int) -> int:
        """Or, for an autograd node outside them, the nearest that its gradient has come through."""
        position = bisect_right(self.bounds, autograd_number(node))
        return position // 2 if position % 2 else downstream

    def before_backward(self, roots: list[Tensor], is_nested: bool, hooks: ExitStack) -> None:
        if self.bounds or any(event.kind == "near-tie" for event in self.observer.events):
            with unobserved():
                self.take_losses([] if is_nested else roots)
                self.hook_gradients(roots, self.region_of, hooks)

    def after_backward(self) -> None:
        self.last_tick = self.clock.now

    def contents(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Those of a region that has not ended are left out."""
        keys = [key for key, entry in self.entries.items() if entry["region"] < len(self.regions)]
        facts = {
            "id": uuid.uuid4().hex,
            "eager_until": self.eager_until,
            "last_tick": self.last_tick,
        }
        facts |= {"regions": self.regions, "entries": [self.entries[key] for key in keys]}
        sketches = {"/probes": torch.stack([self.sketches[k].cpu() for k in keys])} if keys else {}
        return {"probes": facts}, sketches | self.random_states


class WhileCaptured:
    """Hands the clock's calls to the probes of the capture that is under way."""

    def __init__(self, probes: Callable[[], CapturedProbes | None]) -> None:
        self.probes = probes

    def enter_region(self) -> None:
        if (probes := self.probes()) is not None:
            probes.enter_region()

    def leave_region(self, function: Any, arguments: Any, result: Any) -> None:
        if (probes := self.probes()) is not None:
            probes.leave_region(function, arguments, result)

    def before_backward(self, roots: list[Tensor], is_nested: bool, hooks: ExitStack) -> None:
        if (probes := self.probes()) is not None:
            probes.before_backward(roots, is_nested, hooks)

    def after_backward(self) -> None:
        if (probes := self.probes()) is not None:
            probes.after_backward()
