"""Finds the model's parameters inside tensors that an optimizer has in their place.

Master weights and ZeRO's flat partitions have no names. After a step, their values are those of
the parameters that they were copied to, and even gains that began as ones have become distinct.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

PROBE = 8  # elements that are compared before all of them are


@dataclass(frozen=True)
class Run:
    parameter: int
    first: int  # in the parameter
    position: int  # in the flat tensor
    count: int


def same_values(flat: Tensor, parameter: Tensor) -> bool:
    return torch.equal(flat.to(parameter), parameter)


def leading_zeros(flat: Tensor) -> int:
    is_set, first = (flat != 0).max(0)
    return int(first) if is_set else len(flat)


def runs_at(flat: Tensor, position: int, parameters: list[Tensor], inside: bool) -> list[Run]:
    """The runs that begin at `position`: with a parameter's first element, or with any."""
    runs = []
    for number, parameter in enumerate(parameters):
        is_first = parameter[: None if inside else 1] == flat[position].to(parameter)
        firsts = is_first.nonzero().flatten()
        for step in range(1, min(PROBE, len(flat) - position) if len(firsts) > 1 else 0):
            following = parameter[(firsts + step).clamp(max=len(parameter) - 1)]
            agrees = following == flat[position + step].to(parameter)
            firsts = firsts[agrees | (firsts + step >= len(parameter))]
        for first in firsts[: PROBE * PROBE].tolist():
            count = min(len(parameter) - first, len(flat) - position)
            if same_values(flat[position : position + count], parameter[first : first + count]):
                runs.append(Run(number, first, position, count))
    return runs


def find_runs(flat: Tensor, parameters: list[Tensor]) -> list[Run] | None:
    """None unless the flat tensor is, apart from zeros, made of runs that are beyond doubt."""
    found: list[Run] = []
    position = 0
    most_zeros = max((leading_zeros(each) for each in parameters if each.any()), default=0)
    while position < len(flat):
        runs = runs_at(flat, position, parameters, inside=False)
        if not runs and not found:  # a partition may begin in the middle of a parameter
            runs = runs_at(flat, position, parameters, inside=True)
        runs = [run for run in runs if flat[run.position : run.position + run.count].any()]
        longest = [run for run in runs if run.count == max(other.count for other in runs)]
        if len(longest) == 1:
            found += longest
            position += longest[0].count
        elif flat[position] == 0:
            # No run begins further before the next value than a parameter has zeros at its start.
            zeros = leading_zeros(flat[position:])
            position += zeros if position + zeros == len(flat) else max(1, zeros - most_zeros)
        else:
            return None
    return found
