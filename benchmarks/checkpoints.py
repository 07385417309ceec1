"""Times compare on two large checkpoints against cmp on the same bytes, and measures its memory.

checkpoints.py SHARDIFF FOLDER [GIGABYTES]

One side is a Hugging Face folder. The other is a distributed checkpoint from a 2 x 2 mesh, whose
chunks cut rows and columns. Both are in the page cache, so FOLDER needs that much memory too.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.multiprocessing.spawn import spawn

SIZE = 4096  # a matrix in bf16 is then 32 MB
PER_FILE = 16


def weight(number: int) -> torch.Tensor:
    rows = torch.randn(SIZE, 1, generator=torch.Generator().manual_seed(number))
    return (rows * torch.linspace(1, 2, SIZE)).bfloat16()


def save_whole(folder: Path, count: int) -> None:
    folder.mkdir(parents=True)
    files = {f"layers.{n}.weight": f"part{n // PER_FILE}.safetensors" for n in range(count)}
    for first in range(0, count, PER_FILE):
        numbers = range(first, min(first + PER_FILE, count))
        save_file(
            {f"layers.{n}.weight": weight(n) for n in numbers},
            folder / files[f"layers.{first}.weight"],
        )
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def save_part(rank: int, root: Path, count: int) -> None:
    dist.init_process_group("gloo", f"file://{root}/store", world_size=4, rank=rank)
    mesh, state = init_device_mesh("cpu", (2, 2)), {}
    for n in range(count):
        local = weight(n).chunk(2)[rank // 2].chunk(2, 1)[rank % 2].contiguous()
        state[f"layers.{n}.weight"] = DTensor.from_local(local, mesh, [Shard(0), Shard(1)])
    dcp.save(state, checkpoint_id=root / "dcp")  # type: ignore[attr-defined]


def seconds_of(commands: list[list[str]]) -> float:
    start = time.perf_counter()
    for command in commands:
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def unmapped_megabytes(command: list[str]) -> float:
    """The most memory that was the process's own, and not a file's."""
    process, most = subprocess.Popen(command, stdout=subprocess.DEVNULL), 0
    while process.poll() is None:
        lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
        most = max([most, *(int(line.split()[1]) for line in lines if line.startswith("RssAnon"))])
        time.sleep(0.005)
    return most / 1000


def main() -> None:
    shardiff, root = sys.argv[1], Path(sys.argv[2]).resolve()
    count = int(float(sys.argv[3] if sys.argv[3:] else 4) * 1e9 / (2 * SIZE * SIZE))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    if not root.exists():
        save_whole(root / "hf", count)
        spawn(save_part, (root, count), 4)  # type: ignore[no-untyped-call]
    # cmp stops at the first difference, so it is given each file and a copy of it.
    parts = sorted((root / "hf").glob("*.safetensors"))
    plain = [["cmp", str(part), f"{part}.copy"] for part in parts]
    for part in parts:
        Path(f"{part}.copy").write_bytes(part.read_bytes())
    command = [shardiff, "compare", str(root / "hf"), str(root / "dcp")]
    best_cmp = min(seconds_of(plain) for _ in range(4))
    for part in parts:
        Path(f"{part}.copy").unlink()
    for name, flags in (("text", []), ("with --json", ["--json", os.devnull])):
        times = [seconds_of([command + flags]) for _ in range(4)][1:]
        median = statistics.median(times)
        print(f"{name}: {median:.2f} s, {median / best_cmp:.2f} of cmp's {best_cmp:.2f} s")
    print(f"memory beyond the mapping: {unmapped_megabytes(command):.0f} MB")


if __name__ == "__main__":
    main()
