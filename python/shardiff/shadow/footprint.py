"""What one call of a custom operator did besides returning, whatever its schema declares.

vLLM's update of its KV cache declares no mutation, and writes a cache that is not its argument.
Such an operator must not be called a second time.
"""

from __future__ import annotations

import sys
from weakref import WeakSet

import torch
from torch import Tensor


class Footprint:
    def __init__(self, arguments: list[Tensor]) -> None:
        self.arguments = arguments
        self.holders = self.count_holders()
        self.made: WeakSet[torch.UntypedStorage] = WeakSet()
        self.has_effects = False

    def count_holders(self) -> list[tuple[int, int]]:
        """Of each argument, and of its storage, which its views hold."""
        return [
            (sys.getrefcount(t), torch._C._storage_Use_Count(t.untyped_storage()._cdata))
            for t in self.arguments
        ]

    def note_new(self, tensor: Tensor) -> None:
        self.made.add(tensor.untyped_storage())

    def note_write(self, tensor: Tensor) -> None:
        self.has_effects |= tensor.untyped_storage() not in self.made

    def is_only(self, results: list[Tensor]) -> bool:
        """Whether the call wrote nothing older than itself, and kept no tensor but its results."""
        if self.has_effects or not results or self.count_holders() != self.holders:
            return False
        returned = {id(t.untyped_storage()) for t in results if t.layout == torch.strided}
        return all(id(storage) in returned for storage in self.made)
