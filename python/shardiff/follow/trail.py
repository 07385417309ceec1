"""What the ranks leave for the reference: numbered items in named streams, a file for each rank.

They are pickles of the user's own objects. Only the reference's run reads them, and verify then
removes them.
"""

from __future__ import annotations

import hashlib
import pickle
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from shardiff.compat import unobserved
from shardiff.launch.verify_job import VerifyJob
from shardiff.tensors import named_tensors

Items = dict[int, Any]  # by rank


def are_equal(first: Any, second: Any) -> bool:
    a, b = list(named_tensors(first)), list(named_tensors(second))
    if not a and not b:
        return pickle.dumps(first) == pickle.dumps(second)
    return len(a) == len(b) and all(
        x.shape == y.shape and bool(((x == y) | (x.isnan() & y.isnan())).all())
        for (_, x), (_, y) in zip(a, b, strict=True)
    )


def to_own_gpu(storage: Any, device: str) -> Any:
    """The reference sees one GPU. None leaves the storage where it was."""
    return storage.cuda() if device.startswith("cuda") else None


def distinct(items: Items, key: Callable[[Any], Any] = lambda item: item) -> Items:
    """Tensor-parallel ranks have the same data, which counts once."""
    kept: Items = {}
    with unobserved():
        for rank, item in items.items():
            if not any(are_equal(key(item), key(other)) for other in kept.values()):
                kept[rank] = item
    return kept


class Trail:
    def __init__(self, job: VerifyJob) -> None:
        self.job = job
        self.counts: Counter[str] = Counter()
        self.adjusted: dict[str, str] = {}  # for the report: what was followed, and how
        self.facts: dict[str, Any] = {}  # for the judge. docs/capture.schema.json defines them
        self.shares: list[int] = []  # the ranks whose samples made the latest batch
        self.share_size = 0  # the first one's number of samples

    @staticmethod
    def has_several_ranks() -> bool:
        return dist.is_initialized() and dist.get_world_size() > 1

    @property
    def leads(self) -> bool:
        return self.job.leads and self.has_several_ranks()

    @property
    def follows(self) -> bool:
        return self.job.follows > 1 and not self.has_several_ranks()

    def path(self, stream: str, number: int, rank: int) -> Path:
        name = hashlib.sha256(stream.encode()).hexdigest()[:16]
        return self.job.work / "trail" / f"{name}-{number}-{rank}"

    def next_number(self, stream: str) -> int:
        self.counts[stream] += 1
        return self.counts[stream] - 1

    def leave(self, stream: str, item: Any, number: int | None = None) -> None:
        number = self.next_number(stream) if number is None else number
        path = self.path(stream, number, dist.get_rank())
        with unobserved():
            torch.save(item, path.with_suffix(".part"))
        path.with_suffix(".part").replace(path)  # a rank may be ended at any time

    def items(self, stream: str, number: int) -> Items:
        paths = {rank: self.path(stream, number, rank) for rank in range(self.job.follows)}
        with unobserved():
            return {
                rank: torch.load(path, map_location=to_own_gpu, weights_only=False)
                for rank, path in paths.items()
                if path.exists()
            }

    def note_join(self) -> None:
        """If this run fails from now on, verify starts it again with the shares in turn."""
        if not self.job.in_turn and not (self.job.work / "joined").exists():
            self.job.tell("joined")
