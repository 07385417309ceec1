"""Names for a job and for one capture of it, on which the ranks agree with no collective."""

from __future__ import annotations

import os
import secrets
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import torch.distributed as dist

from shardiff.ledger import CAPTURES_BEGUN

# How many captures each set of ranks has begun, in any folder.
CAPTURES_BY_RANKS: Counter[tuple[int, ...]] = Counter()


@dataclass(frozen=True)
class Identity:
    """`job` and `run` are None if the ranks could not agree."""

    job: str | None
    run: str | None
    number: int  # of the job's captures in this folder
    folder: Path
    ranks: tuple[int, ...]

    def withdraw(self) -> None:
        """For a capture that is not saved. Other ranks need not have begun it."""
        CAPTURES_BEGUN[self.folder] -= 1
        CAPTURES_BY_RANKS[self.ranks] -= 1


def agreed(key: str, proposal: str | None) -> str | None:
    """What the first rank to ask has proposed. A job that is restarted may keep its store."""
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    try:
        store = dist.distributed_c10d._get_default_store()
        return proposal and store.compare_set(f"shardiff/{attempt}/{key}", "", proposal).decode()
    except RuntimeError:  # the rank that hosts the store has ended, or the process group is a fake
        return None


def new_identity(folder: Path, ranks: tuple[int, ...]) -> Identity:
    """`ranks` are those that write the capture, and empty with no process group."""
    CAPTURES_BEGUN[folder] += 1
    CAPTURES_BY_RANKS[ranks] += 1
    number = CAPTURES_BEGUN[folder]
    job: str | None = secrets.token_hex(8)  # no seed affects it
    run: str | None = secrets.token_hex(8)
    if ranks:
        job = agreed("job", job)
    if len(ranks) > 1:
        # Either key is enough: nodes may use other paths, and a rank may have missed a capture.
        run = agreed(f"run/{hash(ranks)}/{CAPTURES_BY_RANKS[ranks]}", run)
        run = agreed(f"run/{hash(ranks)}/{number}/{folder}", run)
    return Identity(job, run, number, folder, ranks)
