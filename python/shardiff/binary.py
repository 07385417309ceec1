"""Calls to the shardiff binary, which is the only judge."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
from typing import Any

Folder = str | os.PathLike[str]
FAULT, INCONCLUSIVE = 1, 4  # the exit statuses, besides 0, that come with a report


class ShardiffError(RuntimeError):
    """The binary is missing, or could not judge the captures."""


def run_check(full: Folder, sharded: Folder, *flags: str) -> subprocess.CompletedProcess[str]:
    binary = shutil.which(os.environ.get("SHARDIFF", "shardiff"))
    if binary is None:
        raise ShardiffError("the shardiff binary was not found: put it on PATH, or set SHARDIFF")
    # With "./" in front, a relative name cannot be taken for a flag or an operator.
    folders = [os.path.join(os.curdir, folder) for folder in (full, sharded)]
    done = subprocess.run(
        [binary, "check", *folders, *flags], capture_output=True, encoding="utf-8", errors="replace"
    )
    if done.returncode not in (0, FAULT, INCONCLUSIVE):
        raise ShardiffError(done.stderr.strip() or f"shardiff ended with status {done.returncode}")
    return done


def check(full: Folder, sharded: Folder, *flags: str) -> dict[str, Any]:
    """The JSON report on two captures. `flags` are those of `shardiff check`."""
    report: dict[str, Any] = json.loads(run_check(full, sharded, *flags, "--json", "-").stdout)
    return report


def assert_same(full: Folder, sharded: Folder, *flags: str) -> None:
    """Raises AssertionError with the report's text, unless it is `identical` or `rounding`."""
    __tracebackhide__ = True  # pytest then shows the caller's line
    done = run_check(full, sharded, *flags)
    if done.returncode != 0:
        raise AssertionError(done.stdout)
