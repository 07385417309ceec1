"""Every call of a module, with summaries of its inputs, its outputs and their gradients."""

from __future__ import annotations

import inspect
import re
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import ref

import torch
from torch import Tensor, nn

from shardiff.compat import children_of, in_backward, next_autograd_number, unobserved
from shardiff.format.schema import NO_CALL, Kind, Phase, Sources
from shardiff.format.summaries import line_sums
from shardiff.frameworks.dtensor import local_part, partial_sum_of, placement_of
from shardiff.record.gradient_hooks import Edge, edge_of, hook_operands, hook_output
from shardiff.record.names import Names
from shardiff.record.observer import Observer
from shardiff.record.settings import module_settings
from shardiff.tensors import as_real, dtype_name, has_values, is_float, local_copy, named_tensors

# Keyword arguments that may come before the data itself.
NOT_DATA = ("mask", "position", "label", "token_type")
CACHES = ("cache", "past")
POSITIONS = re.compile(r"(^|_)pos(itions?)?(_ids)?$")


@dataclass
class PartialGradient:
    """An input's gradient, which may leave a call in several parts."""

    real: Tensor
    twin: Tensor | None
    dtype: torch.dtype
    sources: Sources = frozenset()
    parts: int = 0


@dataclass
class RunningCall:
    number: int | None  # None if it is not recorded
    first_node: int = 0
    inputs: dict[Edge, str] = field(default_factory=dict)
    parts: Counter[str] = field(default_factory=Counter)
    random_state: Tensor | None = None


def named_arguments(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    names = code.co_varnames[1 : code.co_argcount] if code else ()
    return dict(zip(names, args, strict=False)) | kwargs


def random_state() -> Tensor:
    on_gpu = [torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else []  # type: ignore[no-untyped-call]
    return torch.cat([torch.get_rng_state(), *on_gpu])


class CallRecorder:
    def __init__(self, names: Names, observer: Observer, cleanup: ExitStack) -> None:
        self.names, self.observer, self.cleanup = names, observer, cleanup
        self.before_pass: Callable[[], None] = lambda: None
        self.note_logits: Callable[[int, Tensor, Tensor], None] = lambda _value, _real, _twin: None
        self.largest_token = -1
        self.calls: list[dict[str, Any]] = []
        self.values: list[dict[str, Any]] = []
        self.rows: list[Tensor] = []
        self.errors: list[Tensor] = []
        self.columns: list[Tensor] = []
        self.tensors: dict[str, Tensor] = {}
        self.stack: list[RunningCall] = []
        self.unfinished: dict[tuple[int, str], PartialGradient] = {}
        # A tensor is often one module's output and the next one's input.
        self.latest: tuple[ref[Tensor], int] | None = None

    def watch(self) -> None:
        for name, module in self.names.distinct_modules():
            enter = partial(self.enter, name)
            for hook in (
                module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True),
                module.register_forward_hook(self.leave, always_call=True),
            ):
                self.cleanup.callback(hook.remove)
        # FSDP1's wrapper gathers the parameters before its module is called.
        for _, wrapper in self.names.wrappers:
            hook = wrapper.register_forward_pre_hook(self.enter_wrapper, prepend=True)
            self.cleanup.callback(hook.remove)

    def innermost(self) -> int | None:
        """Of the recorded calls that have begun and not ended."""
        return next((c.number for c in reversed(self.stack) if c.number is not None), None)

    def enter_wrapper(self, _module: nn.Module, _args: Any) -> None:
        if not self.stack and not in_backward():
            self.finish_gradients()
            self.before_pass()

    def enter(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        starts_pass = not self.stack and not in_backward()
        if starts_pass:
            self.observer.join_thread()
            self.observer.is_scoring = not (torch.is_grad_enabled() and module.training)
            self.finish_gradients()
            self.before_pass()
        parent = self.innermost()
        running = RunningCall(len(self.calls) if self.names.wants(name) else None)
        self.stack.append(running)
        self.observer.running.append(name)
        graph = self.observer.graph
        graph.calls.append(graph.call() if running.number is None else running.number)
        if starts_pass:
            graph.phase = Phase.FORWARD
        if running.number is None:
            return
        if not self.observer.has_twins:
            running.random_state = random_state()
        call: dict[str, Any] = {"module": name, "parent": NO_CALL if parent is None else parent}
        call |= {"class": type(module).__name__, "stack": graph.here()[0]}
        if in_backward():  # as under activation checkpointing
            call["recomputed"] = True
        if isinstance(head_dim := getattr(module, "head_dim", None), int):
            call["head_dim"] = head_dim
        if settings := module_settings(module):
            call["settings"] = settings
        self.calls.append(call)
        running.first_node = next_autograd_number()
        inputs = [*named_tensors(args), *named_tensors(kwargs)]
        if starts_pass:
            self.keep_data(running.number, inputs)
            self.keep_positions(running.number, named_arguments(module, args, kwargs))
        elif not children_of(module) and not in_backward():
            self.keep_indices(running.number, inputs)
        for slot, tensor in inputs:
            is_wanted = is_float(tensor) and not self.is_cache(slot, tensor)
            if is_wanted and self.record(running.number, "input", slot, tensor):
                running.inputs |= {edge_of(tensor): slot} if tensor.requires_grad else {}

    def keep_data(self, call: int, inputs: list[tuple[str, Tensor]]) -> None:
        """Tokens show whether both sides had the same data, and a mask which rows are padding."""
        masks = [t for slot, t in inputs if "attention_mask" in slot and t.dim() == 2]
        data = [t for slot, t in inputs if not any(word in slot for word in NOT_DATA)]
        tokens = [t for t in data[:1] if not is_float(t)]
        for role, tensors in (("mask", masks), ("tokens", tokens)):
            if tensors and has_values(local_part(tensors[0])):
                with unobserved():
                    self.tensors[f"/{call}/{role}"] = local_copy(tensors[0]).long()

    def keep_positions(self, call: int, arguments: dict[str, Any]) -> None:
        """Of the tokens in their sequences. An engine gives those of several in one row."""
        tokens = self.tensors.get(f"/{call}/tokens")
        if tokens is None or not tokens.numel() or not tokens.dim():
            return
        with unobserved():
            self.largest_token = max(self.largest_token, int(tokens.max()))
            for value in (value for name, value in arguments.items() if POSITIONS.search(name)):
                if isinstance(value, Tensor) and not is_float(value) and has_values(value):
                    own = local_copy(value).long().flatten()
                elif type(value) is int:  # that of the first
                    own = value + torch.arange(tokens.shape[-1], device="cpu")
                else:
                    continue
                if len(own) in (tokens.numel(), tokens.shape[-1]):
                    self.tensors[f"/{call}/positions"] = own.repeat(tokens.numel() // len(own))
                    return

    def is_cache(self, slot: str, tensor: Tensor) -> bool:
        """The model's own inputs and outputs are its data, however large."""
        is_data = len(self.stack) <= 1 and not any(word in slot for word in CACHES)
        with unobserved():
            local = local_part(tensor)
            return not is_data and has_values(local) and self.observer.is_cache(local)

    def keep_indices(self, call: int, inputs: list[tuple[str, Tensor]]) -> None:
        """Those of a rotary or a learned embedding are the tokens' positions."""
        for _, tensor in inputs:
            is_index = tensor.dtype in (torch.int32, torch.int64) and tensor.dim() in (1, 2)
            if is_index and has_values(local_part(tensor)):
                with unobserved():
                    self.tensors[f"/{call}/indices"] = local_copy(tensor).long()
                return

    def leave(self, _module: nn.Module, _args: Any, result: Any) -> None:
        if not self.stack:  # the capture began inside this call
            return
        running = self.stack.pop()
        if running.random_state is not None and not running.random_state.equal(random_state()):
            self.observer.event("random", "a random number generator")
            for outer in self.stack:
                outer.random_state = random_state()
        self.observer.running.pop()
        self.observer.graph.calls.pop()
        if running.number is None:
            return
        outputs = []
        for slot, tensor in named_tensors(result):
            is_wanted = (is_float(tensor) or not self.stack) and not self.is_cache(slot, tensor)
            if is_wanted and self.record(running.number, "output", slot, tensor):
                outputs += [(slot, tensor)] if tensor.requires_grad else []
                if not self.stack and not in_backward():
                    self.sample_if_logits(local_part(tensor))
        for slot, tensor in outputs:
            see = partial(self.note_output_gradient, running.number, slot, local_part(tensor).shape)
            hook_output(tensor, see, self.cleanup)
        if running.inputs:
            note = partial(self.note_input_gradient, running.number, running.parts)
            ends = [tensor for _, tensor in outputs]
            running.parts += Counter(
                hook_operands(ends, running.inputs, running.first_node, note, self.cleanup)
            )

    def sample_if_logits(self, local: Tensor) -> None:
        if local.is_floating_point() and local.dim() and 0 <= self.largest_token < local.shape[-1]:
            with unobserved():
                if (twin := self.observer.twin(local)) is not None:
                    self.note_logits(len(self.values) - 1, local, twin)

    def add_value(
        self, call: int, role: str, slot: str, like: Tensor, dtype: torch.dtype, sources: Sources
    ) -> int:
        self.values.append(
            {
                "call": call,
                "role": role,
                "slot": slot,
                "step": self.observer.step,
                "shape": list(as_real(like).shape),
                "dtype": dtype_name(dtype.to_real()),
                "node": self.observer.graph.add(Kind.VALUE, role, sources),
            }
        )
        return len(self.values) - 1

    def summarise(self, value: int, real: Tensor, twin: Tensor | None) -> None:
        rows, errors, columns = line_sums(real, twin)
        self.values[value]["sums"] = len(self.rows)
        self.rows.append(rows)
        self.errors.append(errors)
        self.columns.append(columns)

    def record(
        self, call: int, role: str, slot: str, tensor: Tensor, shape: torch.Size | None = None
    ) -> bool:
        with unobserved():
            local = local_part(tensor)
            if not has_values(local) or local.numel() == 0:
                return False
            if "recomputed" in self.calls[call] and not role.startswith("grad"):
                return True
            twin = self.observer.twin(local)
            shaped = local.reshape(shape) if type(tensor) is Tensor and shape is not None else local
            sources = self.observer.sources(local)
            value = self.add_value(call, role, slot, shaped, local.dtype, sources)
            if (placement := placement_of(tensor)) is not None:
                self.values[value]["placement"] = placement
            summed_over, factor = partial_sum_of(tensor)
            if summed_over:
                self.values[value]["partial"] = True
            if factor != 1:  # the terms of a mean
                shaped, twin = shaped.double() * factor, None if twin is None else twin * factor
            earlier = self.earlier_value(local, sources, self.values[value]["shape"])
            if earlier is None or factor != 1:
                self.summarise(value, shaped, None if twin is None else twin.reshape(shaped.shape))
            else:
                self.values[value]["sums"] = self.values[earlier]["sums"]
            self.observer.mark(local, self.values[value]["node"])
            self.latest = (ref(local), value)
        return True

    def earlier_value(self, local: Tensor, sources: Sources, shape: list[int]) -> int | None:
        """The value just before, if it is this tensor and the shadow run saw no write since."""
        if self.latest is None or self.latest[0]() is not local:
            return None
        earlier = self.latest[1]
        is_same = (
            sources == {self.values[earlier]["node"]} and shape == self.values[earlier]["shape"]
        )
        return earlier if is_same and self.observer.is_unchanged(local) else None

    def note_output_gradient(self, call: int, slot: str, shape: torch.Size, grad: Tensor) -> None:
        self.observer.last_module = self.calls[call]["module"]
        self.record(call, "grad_output", slot, grad, shape)

    def note_input_gradient(
        self, call: int, parts: Counter[str], slot: str, grad: Tensor | None
    ) -> None:
        if grad is None:
            return
        if parts[slot] == 1:
            self.record(call, "grad_input", slot, grad)
            return
        with unobserved():
            local = local_part(grad)
            if not has_values(local) or local.numel() == 0:
                return
            total = self.unfinished.get((call, slot))
            wide = local.to(torch.promote_types(local.dtype, torch.float64), copy=True)
            twin = self.observer.twin(local)
            twin = (wide if twin is None else twin).clone() if self.observer.has_twins else None
            if total is None or total.real.shape != local.shape:
                total = self.unfinished[call, slot] = PartialGradient(wide, twin, local.dtype)
            else:
                total.real += wide
                if total.twin is not None and twin is not None:
                    total.twin += twin
            total.sources |= self.observer.sources(local)
            total.parts += 1
            if total.parts == parts[slot]:
                value = self.finish_gradient(call, slot)
                self.observer.mark(local, self.values[value]["node"], alone=False)

    def finish_gradient(self, call: int, slot: str) -> int:
        total = self.unfinished.pop((call, slot))
        value = self.add_value(call, "grad_input", slot, total.real, total.dtype, total.sources)
        self.summarise(value, total.real, total.twin)
        return value

    def finish_gradients(self) -> None:
        """Parts that have not come by the end of the backward pass lead to unused outputs."""
        with unobserved():
            for call, slot in list(self.unfinished):
                self.finish_gradient(call, slot)

    def contents(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        self.finish_gradients()
        tensors = dict(self.tensors)
        if self.rows:
            tensors |= {"/rows": torch.cat(self.rows), "/columns": torch.cat(self.columns)}
        if self.rows and self.observer.has_twins:
            tensors["/errors"] = torch.cat(self.errors)
        sizes = [[len(r), len(c)] for r, c in zip(self.rows, self.columns, strict=True)]
        return {"calls": self.calls, "values": self.values, "sums": sizes}, tensors
