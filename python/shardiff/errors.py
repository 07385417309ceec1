"""The errors that shardiff raises."""

from __future__ import annotations


class ShardiffError(RuntimeError):
    """A step could not be captured, or the binary is missing or could not judge the captures."""
