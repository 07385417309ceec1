"""The folder of a capture, with one file for each rank. Nothing else in it is ever changed."""

from __future__ import annotations

import json
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from shardiff.errors import ShardiffError

RANK_FILE = re.compile(r"rank(0|[1-9][0-9]*)\.safetensors")
DRAFT_PREFIX = ".shardiff-draft-"


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ShardiffError(f"cannot write {path}: {reason}") from None


def process_start() -> float:
    """When this process began, in the seconds of time.time(). Only Linux says."""
    stat = Path("/proc/self/stat")
    if not stat.exists():
        return 0
    ticks = int(stat.read_text().rpartition(")")[2].split()[19])
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks / os.sysconf("SC_CLK_TCK")


def manifest_in(path: Path) -> dict[str, Any] | None:
    """None if there is no such file. Raises for a file that is not a capture."""
    try:
        with safe_open(path, "pt") as file:
            manifest: dict[str, Any] = json.loads((file.metadata() or {})["shardiff"])
    except (OSError, RuntimeError, SafetensorError, KeyError, ValueError):
        if not os.path.lexists(path):  # another rank may just have removed it
            return None
        raise ShardiffError(
            f"{path} is not a capture, and would be replaced. Move it, or use another folder"
        ) from None
    return manifest


def rank_files(folder: Path) -> dict[int, Path]:
    matches = (RANK_FILE.fullmatch(name) for name in os.listdir(folder))
    return {int(match[1]): folder / match[0] for match in matches if match}


def earlier_captures(folder: Path) -> dict[int, tuple[str | None, float]]:
    """For each rank's file, the job that wrote it, and when. Raises unless all are captures."""
    found = {}
    for rank, path in sorted(rank_files(folder).items()):
        with suppress(FileNotFoundError):
            if (manifest := manifest_in(path)) is not None:
                found[rank] = manifest.get("job"), path.stat().st_mtime
    return found


def remove_captures(folder: Path, ranks: list[int]) -> None:
    for rank in ranks:
        (folder / f"rank{rank}.safetensors").unlink(missing_ok=True)


def remove_drafts(folder: Path, rank: int) -> None:
    """Those of a rank that was killed while it saved."""
    for draft in folder.glob(f"{DRAFT_PREFIX}{rank}-*"):
        shutil.rmtree(draft, ignore_errors=True)


def write_rank(
    folder: Path, rank: int, tensors: dict[str, Tensor], manifest: dict[str, Any]
) -> None:
    """The file appears whole or not at all. A tensor with several names is stored once."""
    first_names: dict[int, str] = {}
    for name, tensor in tensors.items():
        first_names.setdefault(id(tensor), name)
    aliases = {
        name: first_names[id(t)] for name, t in tensors.items() if first_names[id(t)] != name
    }
    text = json.dumps(manifest | {"aliases": aliases}, separators=(",", ":"))
    path, prefix = folder / f"rank{rank}.safetensors", f"{DRAFT_PREFIX}{rank}-"
    with writing_to(path), tempfile.TemporaryDirectory(prefix=prefix, dir=folder) as drafts:
        # safetensors lets only the owner read its files. A plain one shows what the umask allows.
        draft = Path(drafts, path.name)
        draft.touch()
        mode = draft.stat().st_mode
        save_file({name: tensors[name] for name in first_names.values()}, draft, {"shardiff": text})
        if draft.stat().st_mode != mode:
            draft.chmod(mode)
        manifest_in(path)  # the script may have saved something there meanwhile
        draft.replace(path)
