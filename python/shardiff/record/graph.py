"""The one ordered log of what a rank did. Every other record points into it."""

from __future__ import annotations

import threading
from array import array
from collections import defaultdict
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from shardiff.compat import in_backward
from shardiff.format.operator_sums import PACKED, finish_sums, start_sums, weights_for
from shardiff.format.schema import NO_CALL, CollectiveEntry, Kind, Node, Phase
from shardiff.record.source_lines import SourceLines, Stack
from shardiff.tensors import as_real, is_float

SUMS_AT_ONCE = 1024  # then they become one tensor, since each costs more than its numbers do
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
        self.nodes, self.edges = array("q"), array("q")
        self.names: dict[str, int] = {}
        self.stacks: dict[Stack, int] = {}
        self.shapes: dict[int, tuple[int, ...]] = {}  # each summed node's entry in /shapes
        self.started: dict[torch.device, dict[int, tuple[Tensor, Tensor]]] = defaultdict(dict)
        self.finished: list[tuple[list[int], Tensor]] = []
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
        return number

    def summarise(self, node: int, values: Tensor) -> None:
        """Call with the modes off. Of two calls for one node, the later counts."""
        if not values.numel() or PACKED.fullmatch(str(values.dtype)):
            return
        is_forward = self.nodes[node * COLUMNS + Node._fields.index("phase")] == Phase.FORWARD
        values = as_real(values)
        sums = start_sums(values, may_be_masked=is_forward)
        with self.lock:
            self.shapes[node] = (node, int(is_float(values)), values.dim(), *values.shape)
            self.started[values.device][node] = sums
            if len(self.started[values.device]) >= SUMS_AT_ONCE:
                self.finish_sums()

    def finish_sums(self) -> None:
        for started in self.started.values():
            self.finished.append((list(started), finish_sums(list(started.values()))))
        self.started.clear()

    def forget_calls(self) -> None:
        """For a capture that is dropped. Its operators stay, since their results may be used."""
        self.nodes[Node._fields.index("call") :: COLUMNS] = array("q", [NO_CALL] * len(self))
        self.lines.forget_calls()

    def contents(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        with self.lock:
            self.finish_sums()
            weights_for.cache_clear()
            summed = [node for nodes, _ in self.finished for node in nodes]
            sums = [each.cpu() for _, each in self.finished]
            tensors = {
                "/nodes": integers(self.nodes).view(-1, COLUMNS),
                "/edges": integers(self.edges),
                "/shapes": integers([n for node in summed for n in self.shapes[node]]),
            } | ({"/sums": torch.cat(sums)} if sums else {})
            manifest = {
                "operators": list(self.names),
                "frames": list(self.lines.frames),
                "stacks": list(self.stacks),
                "collectives": list(self.collectives),
            }
        return manifest, tensors
