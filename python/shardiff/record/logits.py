"""A sample of each row of logits, and what the script does to them on the way to probabilities.

docs/capture-format.md defines both tables.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from shardiff.record.observer import Observer

SAMPLED_TOKENS = 64
MOST_ROWS = 4096  # of logits, and as many of probabilities
ELEMENTS_AT_ONCE = 1 << 22
MOST_PADDING = 1024  # columns that are cut off the logits


def in_runs(matrix: Tensor) -> tuple[Tensor, ...]:
    return torch.split(matrix, max(1, ELEMENTS_AT_ONCE // matrix.shape[1]))


def sampled_tokens(real: Tensor, twin: Tensor) -> Tensor:
    """Priority sampling, with the same draws on both sides. The likeliest token is always taken.

    A sum over these tokens, by their weights, estimates a mean by the probabilities without bias.
    """
    exact = twin.log_softmax(1)
    ids = torch.arange(1, twin.shape[1] + 1, device=twin.device)
    draws = (ids * ids % 1000003 * 618031 % 1000003 + 1).double() / 1000003
    priorities = (exact - draws.log()).scatter_(1, exact.argmax(1, keepdim=True), math.inf)
    priorities, tokens = priorities.topk(min(SAMPLED_TOKENS + 1, twin.shape[1]))
    least = priorities[:, SAMPLED_TOKENS:] if twin.shape[1] > SAMPLED_TOKENS else None
    tokens = tokens[:, :SAMPLED_TOKENS]
    own = exact.gather(1, tokens)
    weights = own.clone()
    if least is not None:
        weights[:, 1:] = own[:, 1:].maximum(least)
    errors = real.double().log_softmax(1).gather(1, tokens) - own
    columns = [tokens.double(), weights.exp(), twin.gather(1, tokens), errors]
    return torch.stack(columns, 2).nan_to_num(0, 0, 0).float()


def spacing_of(largest: list[float]) -> float:
    """Of a row's three largest values. No temperature and no shift changes it."""
    first, second, third = largest
    is_known = math.isfinite(first - third) and first > third
    return round((first - second) / (first - third), 9) if is_known else math.nan


class LogitsRecorder:
    """Call its methods with the modes off."""

    def __init__(self, observer: Observer) -> None:
        self.observer = observer
        self.logits: list[tuple[int, Tensor, Tensor]] = []  # a value, its samples, its largest
        self.width = 0
        # A node, whether it takes logarithms, the number of logits before it, and its rows.
        self.distributions: list[tuple[int, bool, int, Tensor]] = []
        self.room = {"logits": MOST_ROWS, "probabilities": 2 * MOST_ROWS}

    def take_rows(self, what: str, tensor: Tensor) -> Tensor:
        rows = tensor.detach().reshape(-1, tensor.shape[-1])[: self.room[what]]
        self.room[what] -= len(rows)
        return rows

    def note_logits(self, value: int, real: Tensor, twin: Tensor) -> None:
        if self.observer.step > 0 or not self.room["logits"] or twin.shape[-1] < 3:
            return
        rows, self.width = self.take_rows("logits", twin), twin.shape[-1]
        pairs = zip(in_runs(real.reshape(-1, self.width)[: len(rows)]), in_runs(rows), strict=True)
        samples = torch.cat([sampled_tokens(*pair) for pair in pairs])
        self.logits.append((value, samples, rows.topk(3).values))

    def note_softmax(self, node: int, is_log: bool, given: Tensor) -> None:
        """`given` is the twin of what it was given, with the tokens in its last dimension."""
        is_logits = max(3, self.width // 2, self.width - MOST_PADDING) <= given.shape[-1]
        if self.observer.step > 0 or not is_logits or given.shape[-1] > self.width:
            return
        parts = []
        for rows in in_runs(self.take_rows("probabilities", given)):
            run = rows.double()
            largest = run.topk(3).values
            # Some samplers hide a token with a huge number, and not with minus infinity.
            kept = (run > largest[:, :1] - 5e3).sum(1, keepdim=True)
            shares = run.softmax(1)
            top = shares.amax(1, True).log()
            ids = torch.arange(run.shape[1], dtype=run.dtype, device=run.device)
            parts.append(torch.cat([largest, kept, top, shares @ ids.cos()[:, None]], 1))
        self.distributions.append((node, is_log, len(self.logits), torch.cat(parts)))

    def distribution_rows(self) -> list[list[float]]:
        """A row is known by its spacing, or else by its place among the latest logits."""
        largest = [each.tolist() for _, _, each in self.logits]
        known: dict[float, tuple[int, int]] = {}
        found, indexed = [], 0
        for node, is_log, before, rows in self.distributions:
            for number in range(indexed, before):
                known |= {spacing_of(row): (number, i) for i, row in enumerate(largest[number])}
            indexed = before
            for i, (*own, kept, top, moment) in enumerate(rows.tolist()):
                in_place = (before - 1, i) if len(rows) == len(largest[before - 1]) else None
                place = known.get(spacing_of(own), in_place)
                if place is None or not math.isfinite(top):
                    continue
                logits, last = largest[place[0]][place[1]], min(int(kept), 3) - 1
                span = logits[0] - logits[last]
                is_scaled = last < 2 or spacing_of(own) == spacing_of(logits)
                factor = (own[0] - own[last]) / span if span > 0 and is_scaled else 0
                value = self.logits[place[0]][0]
                found.append([node, is_log, value, place[1], factor, kept, top, moment])
        return found

    def contents(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        tensors = {f"/logits/{value}": samples.cpu() for value, samples, _ in self.logits}
        if rows := self.distribution_rows():
            tensors["/distributions"] = torch.tensor(rows, dtype=torch.float64, device="cpu")
        return {}, tensors
