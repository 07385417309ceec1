"""The errors that shardiff raises, and its warnings."""

from __future__ import annotations

import sys


class ShardiffError(RuntimeError):
    """A step could not be captured, or the binary is missing or could not judge the captures."""


def warn(message: str) -> None:
    """In one write, so that two ranks' lines do not mix."""
    sys.stderr.write(f"shardiff: {message}\n")
    sys.stderr.flush()
