"""Calls to the shardiff binary, which is the only judge."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

from shardiff.errors import ShardiffError
from shardiff.rendezvous.saved_files import CAPTURES_BEGUN, first_late_rank

Folder = str | os.PathLike[str]
PASSED, FAULT, BAD_INPUT, INCONCLUSIVE = 0, 1, 2, 4  # the exit statuses
WITH_REPORT = (PASSED, FAULT, INCONCLUSIVE)


def installed_binary() -> str | None:
    """The one that came in this package's wheel. Its environment need not be active."""
    site = str(Path(__file__).parents[1])
    wheels = metadata.distributions(name="shardiff", path=[site])
    files = (file for wheel in wheels for file in wheel.files or () if file.name == "shardiff")
    return next((str(Path(str(file.locate())).resolve()) for file in files), None)


def find_binary() -> str:
    name = os.environ.get("SHARDIFF") or installed_binary() or "shardiff"
    binary = shutil.which(name)
    if binary is None:
        raise ShardiffError(
            f"the shardiff binary was not found as '{name}': install the wheel, or set SHARDIFF "
            "to the binary's path"
        )
    return binary


def run_check(full: Folder, sharded: Folder, *flags: str) -> tuple[int, str]:
    """The exit status, with the report or else the error."""
    for folder in (full, sharded):
        rank = first_late_rank(Path(folder).resolve())
        if rank is not None:
            return BAD_INPUT, (
                f"rank {rank} has not saved its capture in {folder}. Every rank must have left the "
                "`with`, and must see the same folder"
            )
    # With "./" in front, a relative name cannot be taken for a flag or an operator.
    folders = [os.path.join(os.curdir, folder) for folder in (full, sharded)]
    command = [find_binary(), "check", *folders, *flags]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace")
    if done.returncode in WITH_REPORT:
        return done.returncode, done.stdout
    return done.returncode, done.stderr.strip() or f"shardiff ended with status {done.returncode}"


def check(full: Folder, sharded: Folder, *flags: str) -> dict[str, Any]:
    """The JSON report on two captures. `flags` are those of `shardiff check`."""
    __tracebackhide__ = True  # pytest then shows the caller's line
    status, text = run_check(full, sharded, *flags, "--json", "-")
    if status not in WITH_REPORT:
        raise ShardiffError(text)
    report: dict[str, Any] = json.loads(text)
    return report


def verify(command: Sequence[str | os.PathLike[str]], *flags: str) -> dict[str, Any]:
    """Runs `shardiff verify FLAGS -- COMMAND`, and returns its JSON report if that is a pass.

    Otherwise it raises AssertionError with the report's text.
    """
    __tracebackhide__ = True
    if isinstance(command, str):
        raise TypeError('verify takes a list of words, such as ["torchrun", "train.py"]')
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        own = ["--dir", str(Path(folder, "runs")), *flags, "--json", str(report)]
        words = [find_binary(), "verify", *own, "--", *(os.fspath(word) for word in command)]
        done = subprocess.run(words, capture_output=True, encoding="utf-8", errors="replace")
        if done.returncode not in WITH_REPORT:
            raise ShardiffError(done.stderr.strip())
        if done.returncode != PASSED:
            raise AssertionError(short_report(done.stdout))
        passed: dict[str, Any] = json.loads(report.read_bytes())
        return passed


def assert_same(full: Folder, sharded: Folder, *flags: str) -> None:
    """Raises AssertionError with the report's text, unless it is `identical` or `rounding`.

    Call it on one rank or on all. It waits for every rank's file, and all get the same answer.
    """
    __tracebackhide__ = True
    if not all(isinstance(side, str | os.PathLike) for side in (full, sharded)):
        raise TypeError("assert_same takes the folders that two shardiff.capture() calls wrote")
    ask = partial(run_check, full, sharded, *flags)
    if "torch" in sys.modules:
        from shardiff.rendezvous.shared_answer import answer_once

        folders = [Path(folder).resolve() for folder in (full, sharded)]
        status, text = answer_once(repr([(f, CAPTURES_BEGUN[f]) for f in folders] + [*flags]), ask)
    else:
        status, text = ask()
    if status not in WITH_REPORT:
        raise ShardiffError(text)
    if status != PASSED:
        raise AssertionError(short_report(text))


def short_report(text: str) -> str:
    """With the verdict first, since pytest's summary shows only that line."""
    heading, _, rest = text.partition("\n\n")
    return (rest if heading.startswith("check ") else text).rstrip()
