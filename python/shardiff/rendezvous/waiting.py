"""The one way to wait for another rank: look at what it has left in a store or a folder."""

from __future__ import annotations

import math
import time
from collections.abc import Callable

POLL_SECONDS = 0.01


def wait_until(condition: Callable[[], object], seconds: float = math.inf) -> bool:
    """Whether it came true in time. A store's own wait() would block its other threads."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(POLL_SECONDS)
    return True
