"""Twins for a cache of keys and values, which is huge and mostly unused.

Only the pages that were written by index have fp64 values. Any other use of much of the cache
gives it an ordinary twin.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from shardiff.shadow.checksums import storage_as

PAGE = 1024  # elements
SMALLEST_PAGED = 1 << 22  # bytes
INDEXED_READS = ("aten::index", "aten::index_select")
INDEXED_WRITES = ("aten::index_put_", "aten::_index_put_impl_", "aten::index_copy_")


class Pages:
    def __init__(self, tensor: Tensor, is_packed: bool) -> None:
        """The real values of a packed cache lie elsewhere than a form would look for them."""
        self.is_packed = is_packed
        count = tensor.untyped_storage().nbytes() // tensor.itemsize
        with torch.inference_mode(False):
            self.slots = torch.full((count // PAGE + 1,), -1, device=tensor.device)
            self.pool = torch.empty(1, PAGE, dtype=torch.float64, device=tensor.device)
        self.used = 0

    def unwritten(self, real: Tensor, offsets: Tensor) -> Tensor:
        return real[offsets].double() * (not self.is_packed)

    def read(self, real: Tensor, offsets: Tensor) -> Tensor:
        slots = self.slots[offsets // PAGE]
        return self.pool[slots, offsets % PAGE].where(slots >= 0, self.unwritten(real, offsets))

    def write(self, real: Tensor, offsets: Tensor, values: Tensor) -> None:
        pages = torch.unique(offsets // PAGE)
        new = pages[self.slots[pages] < 0]
        first, self.used = self.used, self.used + len(new)
        if self.used > len(self.pool):
            with torch.inference_mode(False):
                self.pool = torch.cat([self.pool, self.pool.new_empty(self.used, PAGE)])
        self.slots[new] = torch.arange(first, self.used, device=new.device)
        self.pool[first : self.used] = self.unwritten(
            real, elements_of(new).clamp_(max=len(real) - 1)
        )
        self.pool[self.slots[offsets // PAGE], offsets % PAGE] = values

    def forget(self, first: int, end: int) -> None:
        self.slots[first // PAGE : -(-end // PAGE)] = -1

    def copy_into(self, twin: Tensor) -> None:
        pages = (self.slots >= 0).nonzero()[:, 0]
        offsets = elements_of(pages)
        inside = offsets < len(twin)
        twin[offsets[inside]] = self.pool[self.slots[pages]][inside]


def elements_of(pages: Tensor) -> Tensor:
    return pages[:, None] * PAGE + torch.arange(PAGE, device=pages.device)


class PagedView:
    """Stands for a tensor's twin, where that is only indexed."""

    def __init__(self, tensor: Tensor, pages: Pages) -> None:
        self.tensor, self.pages, self.shape = tensor, pages, tensor.shape
        self.real = storage_as(tensor, tensor.dtype, 0, tensor.untyped_storage().nbytes())

    def offsets(self, index: Any) -> Tensor:
        """One dimension at a time, since an expanded tensor takes no memory."""
        total: Any = self.tensor.storage_offset()
        for dim, (size, stride) in enumerate(zip(self.shape, self.tensor.stride(), strict=True)):
            steps = torch.arange(size, device=self.real.device) * stride
            later = [1] * (len(self.shape) - 1 - dim)
            total = total + steps.view(size, *later).expand(self.shape)[index]
        return torch.as_tensor(total, device=self.real.device)

    def __getitem__(self, index: Any) -> Tensor:
        return self.pages.read(self.real, self.offsets(index))

    def __setitem__(self, index: Any, values: Tensor) -> None:
        self.pages.write(self.real, self.offsets(index), values.to(self.pages.pool))


def run_indexed(name: str, self: PagedView, **named: Any) -> Any:
    """One of INDEXED_READS or INDEXED_WRITES."""
    if "indices" in named:
        index = tuple(slice(None) if each is None else each for each in named["indices"])
    else:
        index = (*[slice(None)] * (named["dim"] % len(self.shape)), named["index"].reshape(-1))
    if name in INDEXED_READS:
        found = self[index]
        return named["out"].resize_(found.shape).copy_(found) if "out" in named else found
    self[index] = named["values" if "values" in named else "source"]
    return self
