"""Gives twins to what an autograd.Function or a plain function returns, from its wide form.

The operators inside get none. The twins of its gradients come from the form's own derivative.
"""

from __future__ import annotations

import gc
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardiff.compat import (
    autograd_number,
    is_mode_enabled,
    is_mode_on,
    next_autograd_number,
    on_function_apply,
    on_recomputation,
    tree_leaves,
    tree_map,
    unobserved,
    write_count,
)
from shardiff.errors import ShardiffError
from shardiff.format.schema import Sources
from shardiff.record.gradient_hooks import edge_of
from shardiff.shadow.form_checks import Widen, exact_copy
from shardiff.shadow.mode import TwinMode
from shardiff.shadow.repeat import Repeater
from shardiff.shadow.wide_forms import FUNCTION_FORMS
from shardiff.tensors import has_values, is_float


def tensor_leaves(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


class FormedCall:
    """It keeps copies of the arguments and their twins, since the kernel may overwrite either."""

    def __init__(
        self, repeater: Repeater, name: str, form: Callable[..., Any], arguments: Any
    ) -> None:
        self.repeater, self.operands, self.name, self.form = repeater, repeater.operands, name, form
        given = tensor_leaves(arguments)
        self.edges = [edge_of(tensor) if tensor.requires_grad else None for tensor in given]
        with unobserved():
            self.sources = self.read(given)
            self.reals = tree_map(self.copy_of, arguments)
            self.twins = [self.operands.widen(tensor.detach()).clone() for tensor in given]
        self.received: dict[int, tuple[Tensor, Tensor]] = {}  # a result's gradient, with its twin

    @staticmethod
    def copy_of(leaf: Any) -> Any:
        return leaf.detach().clone() if isinstance(leaf, Tensor) else leaf

    def read(self, tensors: list[Tensor]) -> Sources:
        for tensor in tensors:
            self.operands.note_use(tensor, writes=False)
        return self.operands.read_all(tensors)

    def widened(self, widen: Widen) -> list[Tensor]:
        return [widen(t) if is_float(t) else t.clone() for t in tensor_leaves(self.reals)]

    def run_form(self, tensors: list[Tensor]) -> list[Tensor]:
        rest = iter(tensors)
        args, kwargs = tree_map(lambda x: next(rest) if isinstance(x, Tensor) else x, self.reals)
        return tensor_leaves(self.form(*args, **kwargs))

    def forward(self, tensors: list[Tensor]) -> list[Tensor | None]:
        """For each argument, its values if the form wrote it. Then the results."""
        counts = list(map(write_count, tensors))
        results = self.run_form(tensors)
        written = (t if write_count(t) != n else None for t, n in zip(tensors, counts, strict=True))
        return [*written, *results]

    def backward(self, tensors: list[Tensor], gradients: dict[int, Tensor]) -> list[Tensor | None]:
        """The gradient of each argument, from those of some results."""
        with torch.enable_grad():
            leaves = [tensor.detach().requires_grad_(is_float(tensor)) for tensor in tensors]
            results = self.run_form([leaf.clone() for leaf in leaves])
            used = [number for number in gradients if results[number].requires_grad]
            torch.autograd.backward([results[n] for n in used], [gradients[n] for n in used])
        return [leaf.grad for leaf in leaves]

    def give_twins(self, reals: Sequence[Tensor | None], twins: Sequence[Tensor | None]) -> None:
        for real, twin in zip(reals, twins, strict=False):
            if real is None or twin is None or not has_values(real):
                continue
            if twin.shape != real.shape:
                raise ShardiffError(
                    f"the wide form of {self.name} gives the shape {list(twin.shape)}, where the "
                    f"function gives {list(real.shape)}"
                )
            self.repeater.adopt_result(self.name, real, twin, self.sources)

    def end_forward(self, reals: list[Tensor]) -> None:
        """`reals` are the arguments, and then the results."""
        with unobserved(), torch.inference_mode(False), torch.no_grad():
            self.give_twins(reals, self.forward([twin.clone() for twin in self.twins]))
            self.repeater.form_checks.hold(
                self.name, tensor_leaves(self.reals), reals, lambda w: self.forward(self.widened(w))
            )()

    def end_backward(self, reals: dict[int, Tensor]) -> None:
        """`reals` are the gradients of some arguments."""

        def run_form(widen: Widen) -> list[Tensor | None]:
            gradients = {number: widen(real) for number, (real, _) in self.received.items()}
            return self.backward(self.widened(widen), gradients)

        listed = [reals.get(number) for number in range(len(self.twins))]
        with unobserved():
            gradients = {number: twin for number, (_, twin) in self.received.items()}
            self.give_twins(listed, self.backward(self.twins, gradients))
            self.repeater.form_checks.hold(self.name, tensor_leaves(self.reals), listed, run_form)()

    def follow_backward(self, results: list[Tensor], first_node: int) -> None:
        """An argument's gradient gets a twin if it leaves the call's autograd nodes in one part."""
        exits: dict[Any, dict[int, int]] = {}  # for each node: by its slot, which argument
        pending: list[Any] = [result.grad_fn for result in results]
        while pending:
            node = pending.pop()
            is_inside = node is not None and not hasattr(node, "variable")
            if not is_inside or node in exits or autograd_number(node) < first_node:
                continue
            exits[node] = {}
            for slot, (target, position) in enumerate(node.next_functions):
                edge = (
                    (id(target.variable), 0) if hasattr(target, "variable") else (target, position)
                )
                if self.edges.count(edge) == 1:
                    exits[node][slot] = self.edges.index(edge)
                pending.append(target)
        parts = Counter(number for slots in exits.values() for number in slots.values())
        for node, slots in exits.items():
            made = {r.output_nr: n for n, r in enumerate(results) if r.grad_fn is node}
            node.register_prehook(partial(self.enter_node, made))
            whole = {slot: number for slot, number in slots.items() if parts[number] == 1}
            node.register_hook(partial(self.leave_node, whole))
        self.edges = []  # the nodes would keep themselves alive

    def enter_node(self, made: dict[int, int], gradients: Sequence[Tensor | None]) -> None:
        with unobserved():
            for position, number in made.items():
                if (gradient := gradients[position]) is not None and has_values(gradient):
                    self.sources |= self.read([gradient])
                    twin = self.operands.widen(gradient.detach())
                    self.received[number] = gradient.clone(), exact_copy(twin)
        self.operands.inside.form = self.name

    def leave_node(self, whole: dict[int, int], gradients: Any, _incoming: Any) -> None:
        self.operands.inside.form = None
        reals = {n: gradients[slot] for slot, n in whole.items() if gradients[slot] is not None}
        if reals and self.received:
            self.end_backward(reals)


def watch_functions(mode: TwinMode, cleanup: ExitStack) -> None:
    operands = mode.operands

    def call(function: Any, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        is_followed = is_mode_on(mode) and is_mode_enabled() and not operands.inside.form
        if function not in FUNCTION_FORMS or not is_followed or mode.is_over:
            return run(*args, **kwargs)
        given = tensor_leaves((args, kwargs))
        if not all(map(has_values, given)):
            return run(*args, **kwargs)
        name = function.__name__
        formed = FormedCall(mode.repeater, name, FUNCTION_FORMS[function], (args, kwargs))
        first_node = next_autograd_number()
        with operands.inside.a_form(name):
            result = run(*args, **kwargs)
        formed.end_forward(given + tensor_leaves(result))
        formed.follow_backward(tensor_leaves(result), first_node)
        return result

    if FUNCTION_FORMS:
        cleanup.enter_context(on_function_apply(call))
        # Checkpointing may run a forward pass when such a function asks for its saved tensors.
        cleanup.enter_context(on_recomputation(lambda: operands.inside.a_form(None)))
    for function in [each for each in FUNCTION_FORMS if not isinstance(each, type)]:
        # Modules import it by name, and layers keep it as an attribute.
        for names in (each for each in gc.get_referrers(function) if type(each) is dict):
            for name in [name for name, value in names.items() if value is function]:
                if "__module__" not in names:  # a class would bind it as a method
                    names[name] = partial(call, function, function)
                    cleanup.callback(names.__setitem__, name, function)
