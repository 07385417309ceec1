"""Names for a job and for one capture of it, on which the ranks agree with no collective."""

from __future__ import annotations

import secrets
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch.distributed as dist

from shardiff.rendezvous.saved_files import CAPTURES_BEGUN
from shardiff.rendezvous.store import shared_store


@dataclass
class Identity:
    """`job` and `run` are None if this rank could not ask the others."""

    job: str | None
    run: str | None
    number: int  # of the job's captures in this folder
    folder: Path
    counters: tuple[str, ...] = ()  # the store's keys under which this rank counted the capture

    def withdraw(self) -> None:
        """For a capture that is not saved. Other ranks need not have begun it."""
        CAPTURES_BEGUN[self.folder] -= 1
        with suppress(RuntimeError):
            for key in self.counters:
                shared_store("identity").add(key, -1)


def new_identity(folder: Path, ranks: tuple[int, ...]) -> Identity:
    """`ranks` are those that write the capture, and empty with no process group.

    Each rank proposes random names, and all take those of the first. A rank's captures are counted
    in the store, which a launcher may keep for a second script.
    """
    CAPTURES_BEGUN[folder] += 1
    number, job, run = CAPTURES_BEGUN[folder], secrets.token_hex(8), secrets.token_hex(8)
    if not ranks:
        return Identity(job, run, number, folder)
    # Ranks find each other by how many captures they have begun, since nodes may use other paths.
    # Where the paths are equal, the count in that folder overrides this, since a rank may have
    # missed a capture elsewhere.
    scopes = [f"{hash(ranks)}", f"{hash(ranks)}/{folder}"] if len(ranks) > 1 else []
    counters = tuple(f"count/{dist.get_rank()}/{scope}" for scope in scopes)
    try:
        store = shared_store("identity")
        job = store.compare_set("job", "", job).decode()
        for scope, counter in zip(scopes, counters, strict=True):
            run = store.compare_set(f"run/{store.add(counter, 1)}/{scope}", "", run).decode()
    except RuntimeError:  # the rank that hosts the store has ended, or the process group is a fake
        return Identity(None, None, number, folder)
    return Identity(job, run, number, folder, counters)
