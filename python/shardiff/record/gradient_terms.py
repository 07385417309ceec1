"""What each backward pass adds to a parameter's gradient, before anything accumulates or reduces.

The binary fits a weight to each of these terms, and so finds one that was lost or counted twice.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from shardiff.format.summaries import margins_of

MOST_TERMS = 16  # of a parameter in a step. Later ones are added to the last.


class TermRecorder:
    def __init__(self) -> None:
        self.terms: dict[tuple[str, int], list[tuple[torch.Size, Tensor]]] = defaultdict(list)

    def add(self, name: str, step: int, gradient: Tensor) -> None:
        margins, terms = margins_of(gradient), self.terms[name, step]
        if margins is None:
            return
        if len(terms) == MOST_TERMS and terms[-1][0] == gradient.shape:
            margins = margins + terms.pop()[1]
        terms.append((gradient.shape, margins))

    def contents(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        entries, margins = [], []
        for (name, step), terms in self.terms.items():
            entries += [{"name": name, "step": step, "shape": list(shape)} for shape, _ in terms]
            margins += [each for _, each in terms]
        return {"terms": entries}, {"/terms": torch.cat(margins)} if margins else {}
