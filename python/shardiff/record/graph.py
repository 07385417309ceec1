"""The one ordered log of what a rank did. Every other record points into it."""

from __future__ import annotations

import threading
from array import array
from collections import defaultdict
from collections.abc import Collection
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from shardiff.compat import in_backward
from shardiff.format.operator_sums import HIDDEN, PACKED, sums_of_large, sums_of_small, weights_for
from shardiff.format.schema import NO_CALL, CollectiveEntry, Kind, Node, Phase
from shardiff.format.summaries import run_length
from shardiff.record.source_lines import SourceLines, Stack
from shardiff.tensors import as_real, is_float

# Launching the kernels costs more than summing so few elements, so such results are copied, and
# summed many at a time.
SMALL_RESULT = 1 << 14
RESULTS_AT_ONCE = 256
COLUMNS = len(Node._fields)

Position = tuple[int, int, Phase]  # a stack's number, a module call and a phase


def integers(numbers: array[int] | list[int]) -> Tensor:
    return torch.tensor(list(numbers), dtype=torch.int64, device="cpu")


class Graph:
    def __init__(self) -> None:
        self.step = 0
        self.phase = Phase.FORWARD  # outside a backward pass
        self.calls: list[int] = []  # for each running module, the innermost call that is recorded
        self.lines = SourceLines()
        self.collectives: list[CollectiveEntry] = []
        self.gradients: set[int] = set()  # nodes of a backward pass, and what follows from them
        self.results: set[int] = set()  # modules' outputs, and what follows from them
        self.nodes, self.edges = array("q"), array("q")
        self.names: dict[str, int] = {}
        self.stacks: dict[Stack, int] = {}
        self.shapes: list[int] = []
        self.sums: list[Tensor] = []
        # By node: a small result, whether it had floats, and whether it is of a forward pass.
        self.waiting: dict[int, tuple[Tensor, bool, bool]] = {}
        self.errors: dict[int, tuple[float, Tensor]] = {}  # by node: its unit, its errors' squares
        self.lock = threading.Lock()  # a future's callbacks run in the backend's threads

    def __len__(self) -> int:
        return len(self.nodes) // COLUMNS

    def call(self) -> int:
        return self.calls[-1] if self.calls else NO_CALL

    def here(self) -> Position:
        phase = Phase.FORWARD if self.calls else self.phase
        if in_backward():
            self.phase = Phase.AFTER_BACKWARD
            phase = Phase.FORWARD if self.calls else Phase.BACKWARD
        stack, call = self.lines.here(self.call())
        with self.lock:
            return self.stacks.setdefault(stack, len(self.stacks)), call, phase

    def add(
        self, kind: Kind, name: str, inputs: Collection[int], at: Position | None = None
    ) -> int:
        """Returns the new node's number."""
        at = at or self.here()
        with self.lock:
            number, name_number = len(self), self.names.setdefault(name, len(self.names))
            self.nodes.extend((kind, name_number, *at, self.step, len(inputs)))
            self.edges.extend(sorted(inputs))
        is_backward = at[2] is Phase.BACKWARD and kind is not Kind.EVENT
        if is_backward or not self.gradients.isdisjoint(inputs):
            self.gradients.add(number)
        if (kind is Kind.VALUE and name == "output") or not self.results.isdisjoint(inputs):
            self.results.add(number)
        return number

    def summarise(self, node: int, values: Tensor) -> None:
        """Call with the modes off. Of two calls for one node, the later counts."""
        if not values.numel() or PACKED.fullmatch(str(values.dtype)):
            return
        is_forward = self.nodes[node * COLUMNS + Node._fields.index("phase")] == Phase.FORWARD
        values = as_real(values)
        with self.lock:
            self.waiting.pop(node, None)
            if values.numel() > SMALL_RESULT:
                self.add_shape(node, values, is_float(values))
                self.sums.append(sums_of_large(values, may_be_masked=is_forward))
                return
            self.waiting[node] = values.to(torch.float64, copy=True), is_float(values), is_forward
            if len(self.waiting) >= RESULTS_AT_ONCE:
                self.sum_waiting()

    def note_error(self, node: int, real: Tensor, twin: Tensor) -> None:
        if real.numel() and real.is_floating_point() and not PACKED.fullmatch(str(real.dtype)):
            total: Any = 0
            for own, exact in zip(
                *(torch.split(t.reshape(-1), run_length(t)) for t in (real, twin)), strict=True
            ):
                # Masks would drown the rest.
                errors = own.double().clamp(min=HIDDEN).sub_(exact.clamp(min=HIDDEN))
                total = total + errors.dot(errors)
            self.errors[node] = torch.finfo(real.dtype).eps / 2, total

    def error_rows(self) -> Tensor:
        runs = groupby((norm for _, norm in self.errors.values()), lambda each: each.device)
        norms = [norm for _, run in runs for norm in torch.stack(list(run)).sqrt().tolist()]
        rows = [(n, unit, e) for (n, (unit, _)), e in zip(self.errors.items(), norms, strict=True)]
        return torch.tensor(rows, dtype=torch.float64, device="cpu").nan_to_num(0, 0, 0)

    def add_shape(self, node: int, values: Tensor, has_floats: bool) -> None:
        self.shapes += (node, int(has_floats), values.dim(), *values.shape)

    def sum_waiting(self) -> None:
        groups: dict[tuple[torch.device, torch.Size, bool], list[int]] = defaultdict(list)
        for node, (values, _, is_forward) in self.waiting.items():
            groups[values.device, values.shape, is_forward].append(node)
        for (_, _, is_forward), nodes in groups.items():
            for node in nodes:
                self.add_shape(node, *self.waiting[node][:2])
            self.sums.append(sums_of_small([self.waiting[n][0] for n in nodes], is_forward))
        self.waiting.clear()

    def forget_calls(self) -> None:
        """For a capture that is dropped. Its operators stay, since their results may be used."""
        self.nodes[Node._fields.index("call") :: COLUMNS] = array("q", [NO_CALL] * len(self))
        self.lines.forget_calls()

    def contents(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        with self.lock:
            self.sum_waiting()
            weights_for.cache_clear()
            # Each copy to the host waits for the device, so there is one for each run of them.
            runs = groupby(self.sums, lambda each: each.device)
            sums = [torch.cat(list(run)).cpu() for _, run in runs]
            tensors = {
                "/nodes": integers(self.nodes).view(-1, COLUMNS),
                "/edges": integers(self.edges),
                "/shapes": integers(self.shapes),
            } | ({"/sums": torch.cat(sums)} if sums else {})
            tensors |= {"/node_errors": self.error_rows()} if self.errors else {}
            manifest = {
                "operators": list(self.names),
                "frames": list(self.lines.frames),
                "stacks": list(self.stacks),
                "collectives": list(self.collectives),
            }
        return manifest, tensors
