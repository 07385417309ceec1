"""What both runs take at each tick. A *probe* is one tensor's sketch, with its tick, kind and name.

Tensors that have all three in common, such as those of a model and its copy, are added up.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardiff.compat import buffers_in, parameters_in, unobserved
from shardiff.frameworks.dtensor import local_part, partial_sum_of
from shardiff.launch.model_search import live_modules, outermost
from shardiff.plain.clock import Clock
from shardiff.record.names import Names, dotted
from shardiff.tensors import has_values, is_float, named_tensors

Key = tuple[int, str, str]
MAY_BE_MASKED = ("input", "output")


def leaves_from(roots: list[Tensor], label: Callable[[Any, int], int]) -> dict[Tensor, int]:
    """The tensors that get gradients. `label` is given each node, and its label so far."""
    leaves: dict[Tensor, int] = {}
    pending: list[tuple[Any, int]] = [(root.grad_fn, -1) for root in roots]
    seen = {None}
    while pending:
        node, downstream = pending.pop()
        if node in seen:
            continue
        seen.add(node)
        if hasattr(node, "variable"):
            leaves[node.variable] = downstream
        else:
            own = label(node, downstream)
            pending += [(target, own) for target, _ in node.next_functions]
    return leaves


class Prober(ABC):
    """Call its methods with the modes off."""

    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self.modules: list[tuple[str, nn.Module]] | None = None  # from the first probe on
        self.names: dict[int, str] = {}  # by a tensor's id

    @abstractmethod
    def add(self, key: Key, local: Tensor, region: int) -> None: ...

    @abstractmethod
    def kind_of_state(self, name: str, local: Tensor, is_first: bool) -> str | None:
        """It is `state` if a region wrote it, and otherwise a `weight` at the first probe."""

    @abstractmethod
    def is_written(self, argument: str, local: Tensor) -> bool: ...

    def take(self, kind: str, name: str, tensor: Tensor, region: int = -1) -> None:
        # Compiled code may reduce a DTensor earlier or later, and the two are then not comparable.
        name += ", a partial sum" * bool(partial_sum_of(tensor)[0])
        if has_values(local := local_part(tensor).detach()) and local.numel():
            self.add((self.clock.now, kind, name), local, region)

    def states(self) -> Iterator[tuple[str, Tensor]]:
        """Asks the modules each time, since FSDP puts other tensors in their place."""
        if self.modules is None:
            roots = outermost(live_modules())
            self.modules = [
                each for root in roots for each in Names(root, (), str).distinct_modules()
            ]
        for path, module in self.modules:
            for name, tensor in (parameters_in(module) | buffers_in(module)).items():
                if tensor is not None and is_float(tensor):
                    yield dotted(path, name), tensor

    def take_states(self) -> None:
        is_first, by_name = self.modules is None, defaultdict(list)
        for name, tensor in self.states():
            if has_values(local_part(tensor)):
                by_name[name].append(tensor)
        for name, tensors in by_name.items():
            kinds = {self.kind_of_state(name, local_part(t), is_first) for t in tensors} - {None}
            for tensor in tensors if kinds else ():
                self.take("state" if "state" in kinds else "weight", name, tensor)

    def take_region(self, arguments: Any, result: Any) -> None:
        self.take_states()
        args, kwargs = arguments
        for slot, tensor in (*named_tensors(args), *named_tensors(kwargs)):
            if has_values(local := local_part(tensor)):
                name = f"argument {slot}"
                self.take("output" if self.is_written(name, local) else "input", name, tensor)
        for slot, tensor in named_tensors(result):
            if is_float(tensor):
                self.take("output", f"output {slot}".strip(), tensor)

    def name_of(self, leaf: Tensor) -> str:
        if id(leaf) not in self.names:
            self.names |= {id(tensor): name for name, tensor in reversed(list(self.states()))}
        return self.names.get(id(leaf), f"a tensor of the shape {list(leaf.shape)}")

    def hook_gradients(
        self, roots: list[Tensor], label: Callable[[Any, int], int], hooks: ExitStack
    ) -> None:
        """Each is taken as autograd gives it, before any other rank's is added."""

        def see(leaf: Tensor, region: int, gradient: Tensor | None) -> None:
            with unobserved():
                if gradient is not None:
                    self.take("gradient", self.name_of(leaf), gradient, region)

        self.names.clear()
        for leaf, region in leaves_from(roots, label).items():
            hooks.callback(leaf.register_hook(partial(see, leaf, region)).remove)  # type: ignore[no-untyped-call]

    def take_losses(self, roots: list[Tensor]) -> None:
        if self.modules is None:
            self.take_states()
        for root in roots:
            self.take("output" if self.clock.is_in_region else "loss", "loss", root)


def random_states() -> dict[str, Tensor]:
    on_gpu = {"cuda": torch.cuda.get_rng_state()} if torch.cuda.is_initialized() else {}  # type: ignore[no-untyped-call]
    return {"cpu": torch.get_rng_state()} | on_gpu
