"""The captures that this process has begun, so that a check can wait for the other ranks' files."""

from __future__ import annotations

import json
import time
from collections import Counter
from pathlib import Path

# For each folder, how many captures were begun in it. Ranks that agree are in one capture.
CAPTURES_BEGUN: Counter[Path] = Counter()
# For each folder, how many ranks write the latest, if another process is among them.
WRITERS: dict[Path, int] = {}
SAVE_WAIT_SECONDS = 300.0


def capture_number(path: Path) -> int:
    """0 while there is no file."""
    from safetensors import safe_open

    try:
        with safe_open(path, "pt") as file:
            return int(json.loads(file.metadata()["shardiff"])["number"])
    except FileNotFoundError:
        return 0


def first_late_rank(folder: Path) -> int | None:
    """Waits for every rank's file of the latest capture, and returns one that never came."""
    deadline = time.monotonic() + SAVE_WAIT_SECONDS
    for rank in range(WRITERS.get(folder, 0)):
        while capture_number(folder / f"rank{rank}.safetensors") < CAPTURES_BEGUN[folder]:
            if time.monotonic() > deadline or not folder.is_dir():
                return rank
            time.sleep(0.05)
    WRITERS.pop(folder, None)
    return None
