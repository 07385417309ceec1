"""Which ranks have saved their capture. Ranks end at different points, so it uses no collective."""

from __future__ import annotations

import math
import time

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store

POLL_SECONDS = 0.02


class RollCall:
    def __init__(self) -> None:
        self.rank, self.world, self.own_bytes = 0, 1, 0
        self.store: Store | None = None
        self.total_bytes: int | None = None  # known once every rank has saved
        if dist.is_initialized():
            self.rank, self.world = dist.get_rank(), dist.get_world_size()
            self.store = PrefixStore("shardiff/record", dist.distributed_c10d._get_default_store())

    def answer(self, size: int) -> None:
        """Says that this rank has saved a file of `size` bytes."""
        self.own_bytes = size
        if self.store is None:
            self.total_bytes = size
            return
        try:
            self.store.add("bytes", size)
            self.store.add("saved", 1)
        except dist.DistError:  # the rank that hosts the store has ended
            self.store = None

    def wait(self, seconds: float = math.inf) -> bool:
        """Whether nobody is left to wait for."""
        deadline = time.monotonic() + seconds
        try:
            while self.store is not None and self.total_bytes is None:
                if self.store.add("saved", 0) >= self.world:
                    self.total_bytes = self.store.add("bytes", 0)
                elif time.monotonic() > deadline:
                    return False
                else:
                    time.sleep(POLL_SECONDS)
        except dist.DistError:
            self.store = None
        return True
