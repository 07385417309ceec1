"""The folder of a capture, with one file for each rank."""

from __future__ import annotations

import json
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor


def process_start() -> float:
    """When this process began, in the seconds of time.time(). Only Linux says."""
    stat = Path("/proc/self/stat")
    if not stat.exists():
        return 0
    ticks = int(stat.read_text().rpartition(")")[2].split()[19])
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks / os.sysconf("SC_CLK_TCK")


def remove_earlier_files(folder: Path, rank: int, world: int) -> None:
    """Leaves nothing of an earlier run, even if some rank of this one never gets here.

    Another rank may have saved already. It cannot have done so before this process began, since
    the ranks have met since then, so a file that is older is stale.
    """
    began = process_start()
    for path in folder.glob("rank*.safetensors"):
        number = path.stem.removeprefix("rank")
        with suppress(FileNotFoundError):  # another rank was faster
            if number.isdigit() and (
                int(number) == rank or int(number) >= world or path.stat().st_mtime < began
            ):
                path.unlink()


def write_rank(path: Path, tensors: dict[str, Tensor], manifest: dict[str, Any]) -> None:
    """A tensor that stands under several names is stored once."""
    first_names: dict[int, str] = {}
    for name, tensor in tensors.items():
        first_names.setdefault(id(tensor), name)
    aliases = {
        name: first_names[id(t)] for name, t in tensors.items() if first_names[id(t)] != name
    }
    text = json.dumps(manifest | {"aliases": aliases}, separators=(",", ":"))
    draft = path.with_suffix(".part")
    try:
        save_file({name: tensors[name] for name in first_names.values()}, draft, {"shardiff": text})
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
