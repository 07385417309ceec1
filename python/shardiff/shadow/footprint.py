"""What one call of a custom operator did besides returning, whatever its schema declares.

vLLM's update of its KV cache declares no mutation, and writes a cache that is not its argument.
Such an operator must not be called a second time.
"""

from __future__ import annotations

import sys
from weakref import WeakSet

import torch
from torch import Tensor

from shardiff.compat import storage_key, storage_references


class Footprint:
    def __init__(self, arguments: list[Tensor]) -> None:
        self.arguments = arguments
        self.references = self.reference_counts()
        self.made: WeakSet[torch.UntypedStorage] = WeakSet()
        self.has_effects = False

    def reference_counts(self) -> list[tuple[int, int]]:
        """Of each argument, and of its storage, which its views refer to."""
        return [(sys.getrefcount(t), storage_references(storage_key(t))) for t in self.arguments]

    def note_new(self, tensor: Tensor) -> None:
        self.made.add(tensor.untyped_storage())

    def note_write(self, tensor: Tensor) -> None:
        self.has_effects |= tensor.untyped_storage() not in self.made

    def is_pure(self, results: list[Tensor]) -> bool:
        """Whether the call wrote nothing older than itself, and kept no tensor but its results."""
        if self.has_effects or not results or self.reference_counts() != self.references:
            return False
        returned = {id(t.untyped_storage()) for t in results if t.layout == torch.strided}
        return all(id(storage) in returned for storage in self.made)
