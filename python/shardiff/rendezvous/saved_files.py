"""The captures that this process has begun, so that a check can wait for the other ranks' files."""

from __future__ import annotations

import json
import time
from collections import Counter
from functools import partial
from pathlib import Path

from shardiff.rendezvous.waiting import wait_until

# For each folder, how many captures were begun in it. Ranks that agree are in one capture.
CAPTURES_BEGUN: Counter[Path] = Counter()
# For each folder, how many ranks write the latest, if another process is among them, and their job.
WRITERS: dict[Path, tuple[int, str | None]] = {}
SAVE_WAIT_SECONDS = 300.0


def capture_number(path: Path, job: str | None) -> int:
    """0 while there is no file, or only one that an earlier job left."""
    from safetensors import safe_open

    try:
        with safe_open(path, "pt") as file:
            manifest = json.loads(file.metadata()["shardiff"])
    except FileNotFoundError:
        return 0
    is_earlier = job is not None and manifest.get("job", "") not in (job, None)
    return 0 if is_earlier else int(manifest["number"])


def first_late_rank(folder: Path) -> int | None:
    """Waits for every rank's file of the latest capture, and returns one that never came."""
    deadline = time.monotonic() + SAVE_WAIT_SECONDS
    world, job = WRITERS.get(folder, (0, None))

    def is_settled(rank: int) -> bool:
        number = capture_number(folder / f"rank{rank}.safetensors", job)
        return number >= CAPTURES_BEGUN[folder] or not folder.is_dir()

    for rank in range(world):
        has_come = wait_until(partial(is_settled, rank), deadline - time.monotonic())
        if not has_come or not folder.is_dir():
            return rank
    WRITERS.pop(folder, None)
    return None
