"""The captures that this process has begun, so that a check can wait for the other ranks' files."""

from __future__ import annotations

import json
import time
from collections import Counter
from pathlib import Path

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
    for rank in range(world):
        while capture_number(folder / f"rank{rank}.safetensors", job) < CAPTURES_BEGUN[folder]:
            if time.monotonic() > deadline or not folder.is_dir():
                return rank
            time.sleep(0.05)
    WRITERS.pop(folder, None)
    return None
