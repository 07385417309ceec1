"""How the ranks agree on the step after which the evidence is complete."""

from __future__ import annotations

from contextlib import suppress

import torch.distributed as dist

from shardiff.rendezvous.store import has_process_group, shared_store
from shardiff.rendezvous.waiting import wait_until

MOST_STEPS = 8
# A rank says what it needs as its optimizer steps. With no optimizer it says so only as its next
# pass begins, and in a pipeline that waits for the rank that asks.
PATIENCE_SECONDS = 60.0


class LastStep:
    def __init__(self) -> None:
        self.told: set[int] = set()
        self.answers: dict[int, bool] = {}

    def tell(self, step: int, is_complete: bool) -> None:
        """A later word about the same step replaces this one."""
        self.told.add(step)
        if has_process_group():
            with suppress(dist.DistError):
                shared_store("last step").set(f"{step}/{dist.get_rank()}", str(int(is_complete)))

    def is_last(self, step: int, is_complete: bool) -> bool:
        """Steps count from 1. The first rank to have heard from all decides."""
        if step >= MOST_STEPS:
            return True
        if not has_process_group():
            return is_complete
        if step not in self.answers:
            self.answers[step] = self.ask(step, is_complete)
        return self.answers[step]

    def ask(self, step: int, is_complete: bool) -> bool:
        patience = PATIENCE_SECONDS if step in self.told else PATIENCE_SECONDS / 12
        self.tell(step, is_complete)
        store = shared_store("last step")
        keys = [f"{step}/{rank}" for rank in range(dist.get_world_size())]
        with suppress(dist.DistError):
            wait_until(lambda: store.check(keys) or store.check([str(step)]), patience)
            is_last = all(store.get(key) == b"1" for key in keys if store.check([key]))
            return store.compare_set(str(step), "", str(int(is_last))) == b"1"
        return is_complete
