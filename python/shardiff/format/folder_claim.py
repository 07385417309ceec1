"""Takes a folder for one job's capture, and keeps other jobs out while that is being made.

Each rank holds a lock on a file of its own, which names its job. The system drops the lock when
the process ends, so a killed job blocks nobody.
"""

from __future__ import annotations

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from shardiff.errors import ShardiffError
from shardiff.format.folder import (
    earlier_captures,
    process_start,
    remove_captures,
    remove_drafts,
    writing_to,
)

LOCK_PREFIX = ".shardiff-lock-"
# A process never conflicts with its own POSIX lock, and drops it by closing any copy of the file.
LOCKS_HELD: set[Path] = set()


def folder_in_use(folder: Path) -> ShardiffError:
    return ShardiffError(
        f"another job, or another group of ranks, is capturing into {folder}. Give each its own "
        "folder"
    )


def jobs_in(folder: Path) -> Iterator[str]:
    """The job of each rank that another process is capturing here."""
    for path in set(folder.glob(f"{LOCK_PREFIX}*")) - LOCKS_HELD:
        with suppress(OSError), path.open() as file:
            # A rank locks byte 0 to claim its number, and byte 1 once its job's name is written.
            # Only byte 1 is tested here, so that the test cannot make another's claim fail.
            try:
                fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, 1)
            except (BlockingIOError, PermissionError):
                yield file.read()


@contextmanager
def rank_lock(folder: Path, rank: int, job: str) -> Iterator[None]:
    path = folder / f"{LOCK_PREFIX}{rank}"
    if path in LOCKS_HELD:
        raise folder_in_use(folder)
    with ExitStack() as cleanup:
        with writing_to(folder):
            file = cleanup.enter_context(path.open("ab", buffering=0))
            # Some cluster file systems have no locks. The run's identity still shows a mix.
            with suppress(OSError):
                try:
                    fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, 0)
                except (BlockingIOError, PermissionError):
                    raise folder_in_use(folder) from None
            LOCKS_HELD.add(path)
            cleanup.callback(LOCKS_HELD.discard, path)
            cleanup.callback(path.unlink, missing_ok=True)
            file.truncate(0)
            file.write(job.encode())
            with suppress(OSError):
                fcntl.lockf(file, fcntl.LOCK_EX, 1, 1)
        yield


def clear_before_script(folder: Path) -> frozenset[str | None]:
    """So that `check` finds no earlier run, if the script fails before its capture begins.

    A newer file may be that of a faster rank of this job. Returns the jobs that had files there.
    """
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
        earlier, began = earlier_captures(folder), process_start()
        if not list(jobs_in(folder)):
            remove_captures(folder, [r for r, (_, time) in earlier.items() if time < began])
    return frozenset(job for job, _ in earlier.values())


@contextmanager
def claim_folder(
    folder: Path, rank: int, world: int, job: str | None, earlier_jobs: frozenset[str | None] | None
) -> Iterator[None]:
    """Leaves nothing of an earlier run, even if some rank of this one never gets here.

    `earlier_jobs` is what clear_before_script found. Any other job that has saved here since then
    is not an earlier run, but one that shares the folder.
    """
    with rank_lock(folder, rank, job or ""):
        with writing_to(folder):
            earlier, began = earlier_captures(folder), process_start()
            others: set[str | None] = set(jobs_in(folder))
            if earlier_jobs is not None:
                others |= {writer for writer, _ in earlier.values()} - earlier_jobs
            if job is not None and others - {job, "", None}:
                raise folder_in_use(folder)
            stale = [
                number
                for number, (writer, time) in earlier.items()
                if number == rank
                or number >= world
                or (writer != job if writer and job else time < began)
            ]
            remove_captures(folder, stale)
            remove_drafts(folder, rank)
        yield


os.register_at_fork(after_in_child=LOCKS_HELD.clear)
