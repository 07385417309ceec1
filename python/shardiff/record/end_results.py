"""The table of end results, in which each tensor is a row of sums."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardiff.format.summaries import (
    KEY_CLASSES,
    LARGEST_KEPT_WHOLE,
    keyed_sums,
    keys_of,
    line_hashes,
    margins_of,
)
from shardiff.record.observer import Observer
from shardiff.tensors import as_real, dtype_name

SAMPLE = 4096


@dataclass
class Start:
    number: int  # its row
    keys: Tensor
    sample: Tensor  # of its latest values
    shape: torch.Size
    is_zero: bool = False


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


class EndResults:
    """Call its methods with the modes off."""

    def __init__(self, observer: Observer) -> None:
        self.observer = observer
        self.entries: list[dict[str, Any]] = []
        self.sums: list[Tensor] = []
        self.margins: dict[int, Tensor] = {}
        self.tensors: dict[str, Tensor] = {}

    def new_start(self, values: Tensor) -> Start:
        """For the row that is added next."""
        sample = sample_of(values)
        is_zero = values.numel() > 0 and not sample.any() and not values.any()
        return Start(len(self.entries), keys_of(values), sample, values.shape, is_zero)

    def add(
        self,
        kind: str,
        start: Start,
        real: Tensor,
        twin: Tensor | None,
        facts: dict[str, Any],
        first: int = 0,
        sums: Tensor | None = None,
    ) -> None:
        count = as_real(real).numel()
        if count <= LARGEST_KEPT_WHOLE:
            whole = as_real(real if twin is None else twin).reshape(-1)
            self.tensors[f"/end/{len(self.entries)}"] = whole.to("cpu", torch.float64, copy=True)
        keys = start.keys[first : first + count]
        self.sums.append(keyed_sums(real, twin, keys) if sums is None else sums)
        entry = {"kind": kind, "start": start.number, "step": self.observer.step, "first": first}
        values = real if twin is None else twin
        if values.dim() == 1 and len(start.shape) > 1 and "absent" not in facts:
            values = in_its_place(values, first, start.shape)
        margins = margins_of(values) if values.dim() > 1 and kind != "state" else None
        if margins is not None:
            entry["margins"] = list(values.shape)
            self.margins[len(self.entries)] = margins
        if kind == "parameter" and (lines := line_hashes(real)) is not None:
            entry["lines"], self.tensors[f"/lines/{len(self.entries)}"] = lines
        self.entries.append(
            entry | {"shape": list(real.shape), "dtype": dtype_name(real.dtype.to_real())} | facts
        )

    def replace_with_last(self, row: int) -> None:
        """For a tensor that was read too early. The row keeps its step."""
        self.entries[row] = self.entries.pop() | {"step": self.entries[row]["step"]}
        self.sums[row] = self.sums.pop()
        last = len(self.entries)
        if last in self.margins:
            self.margins[row] = self.margins.pop(last)
        if f"/end/{last}" in self.tensors:
            self.tensors[f"/end/{row}"] = self.tensors.pop(f"/end/{last}")

    def add_state(
        self, real: Tensor, twin: Tensor | None, facts: dict[str, Any], unless_like: int | None
    ) -> int:
        """State has no keys, since it need not keep its shape. Returns the row that has it."""
        keys = torch.zeros(1, dtype=torch.uint8, device=real.device).expand(as_real(real).numel())
        sums, positions = keyed_sums(real, twin, keys), slice(KEY_CLASSES, -1)
        if unless_like is not None and self.sums[unless_like][positions].equal(sums[positions]):
            return unless_like
        start = Start(len(self.entries), keys, sums, real.shape)
        self.add("state", start, real, twin, facts, sums=sums)
        return start.number

    def contents(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        sums = {"/ends": torch.stack(self.sums)} if self.sums else {}
        sums |= {"/margins": torch.cat(list(self.margins.values()))} if self.margins else {}
        return {"ends": self.entries}, self.tensors | sums
