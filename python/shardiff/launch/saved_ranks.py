"""Which ranks have saved their capture. Ranks end at different points, so it uses no collective."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist

from shardiff.compat import Store
from shardiff.launch.summary import Saved
from shardiff.rendezvous.store import remove_file_of, shared_store
from shardiff.rendezvous.waiting import wait_until


class SavedRanks:
    def __init__(self) -> None:
        self.rank, self.world = 0, 1
        self.store: Store | None = None
        self.answers: list[Saved] = []  # this rank's. Rank 0 gets all, once all have saved
        self.is_complete = False
        self.has_lost_host = False  # the rank that hosts the store has ended
        if dist.is_initialized():
            self.rank, self.world = dist.get_rank(), dist.get_world_size()
            self.store = shared_store("record")

    def keys(self, prefix: str) -> list[str]:
        return [f"{prefix}/{rank}" for rank in range(self.world)]

    def answer(self, saved: Saved) -> None:
        self.answers = [saved]
        if self.store is not None:
            with self.asking():
                self.store.set(self.keys("saved")[self.rank], json.dumps(saved))
                self.store.add("saved", 1)

    def wait(self, seconds: float = math.inf) -> bool:
        """Whether nobody is left to wait for. Two threads may ask at once."""
        with self.asking():
            return wait_until(self.is_nobody_awaited, seconds)
        return True

    def is_nobody_awaited(self) -> bool:
        if self.store is None or self.is_complete or self.has_lost_host:
            return True
        if self.store.add("saved", 0) < self.world:
            return False
        if self.rank == 0:
            self.answers = [json.loads(self.store.get(key)) for key in self.keys("saved")]
        self.is_complete = True
        return True

    def leave(self, seconds: float) -> None:
        """Rank 0 goes last: it may host the store, whose clients print a trace when it ends."""
        store, keys = self.store, self.keys("left")
        if store is None or self.has_lost_host:
            return
        with self.asking():
            store.set(keys[self.rank], "1")
            if self.rank == 0 and wait_until(lambda: store.check(keys), seconds):
                remove_file_of(store)

    @contextmanager
    def asking(self) -> Iterator[None]:
        try:
            yield
        except dist.DistError:
            self.has_lost_host = True
