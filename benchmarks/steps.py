"""What capturing and checking a training step cost.

    steps.py SHARDIFF (model | growth)

`model` is SmolLM2-135M in bf16 at 128 tokens, in one process and on 3 tensor-parallel ranks. It
needs transformers.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PACKAGE = Path(__file__).resolve().parents[1] / "python"


def capture_for(mode: str, model: Any, folder: str) -> AbstractContextManager[object]:
    if mode == "plain":
        return nullcontext()
    capture = import_module("shardiff").capture
    manager: AbstractContextManager[object] = capture(model, folder, compact=mode == "compact")
    return manager


def small_step(layers: int, tokens: int, rank: int, world: int) -> tuple[Any, Any]:
    """Data-parallel blocks with no attention, whose square would hide the rest."""
    import torch
    from torch import nn

    torch.manual_seed(0)
    blocks = [(nn.LayerNorm(128), nn.Linear(128, 128), nn.GELU()) for _ in range(layers)]
    model, x = nn.Sequential(*(m for b in blocks for m in b)), torch.randn(world, tokens, 128)
    own = x[rank] if torch.distributed.is_initialized() else x

    def step() -> None:
        model.zero_grad()
        model(own).square().sum().backward()
        for parameter in model.parameters() if torch.distributed.is_initialized() else ():
            torch.distributed.all_reduce(parameter.grad)

    return model, step


def pretrained_step(world: int) -> tuple[Any, Any]:
    import torch

    plan = {"tp_plan": "auto"} if world > 1 else {}
    loader = import_module("transformers").AutoModelForCausalLM
    model = loader.from_pretrained(MODEL, dtype=torch.bfloat16, **plan)
    ids = torch.randint(1000, (1, 128), generator=torch.Generator().manual_seed(0))

    def step() -> None:
        model.zero_grad()
        model(ids, labels=ids).loss.backward()

    return model, step


def rank_main(mode: str, folder: str, *sizes: str) -> None:
    import torch

    rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if world > 1:
        torch.distributed.init_process_group("gloo", f"file://{folder}.store", None, world, rank)
    model, step = (
        small_step(int(sizes[0]), int(sizes[1]), rank, int(sizes[2]))
        if sizes
        else pretrained_step(world)
    )
    step()
    import_module("torch._dynamo")  # which the first capture would otherwise pay for
    times = []
    for _ in range(2):
        model.zero_grad()
        began = time.perf_counter()
        with capture_for(mode, model, folder):
            step()
        times.append(time.perf_counter() - began)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
    print(json.dumps([min(times), peak]))


def run(mode: str, world: int, folder: str, *sizes: int) -> tuple[float, float, float]:
    """The slowest rank's seconds, and the megabytes of all ranks' memory and files."""
    env = os.environ | {"WORLD_SIZE": str(world), "PYTHONPATH": str(PACKAGE)}
    env |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "TRANSFORMERS_VERBOSITY": "error"}
    command = [sys.executable, SCRIPT, "rank", mode, os.path.abspath(folder), *map(str, sizes)]
    ranks = [
        subprocess.Popen(
            command, env=env | {"RANK": str(rank), "LOCAL_RANK": str(rank)}, stdout=subprocess.PIPE
        )
        for rank in range(world)
    ]
    costs = [json.loads(rank.communicate()[0].splitlines()[-1]) for rank in ranks]
    size = sum(path.stat().st_size for path in Path(folder).glob("*")) / 1e6
    return max(cost[0] for cost in costs), sum(cost[1] for cost in costs), size


def check_seconds(binary: str, name: str) -> float:
    times = []
    for _ in range(2):
        began = time.perf_counter()
        subprocess.run(
            [binary, "check", f"{name}-full", f"{name}-sharded"],
            stdout=subprocess.DEVNULL,
            check=True,
        )
        times.append(time.perf_counter() - began)
    return min(times)


def whole_model(binary: str) -> None:
    costs = {
        mode: [run(mode, 1, f"{mode}-full"), run(mode, 3, f"{mode}-sharded")]
        for mode in ("plain", "shadow", "compact")
    }
    print(f"a plain step in 1 process: {costs['plain'][0][0]:.2f} s")
    for mode in ("shadow", "compact"):
        for name, own, plain in zip(
            ("1 process", "3 ranks"), costs[mode], costs["plain"], strict=True
        ):
            print(
                f"{mode}, {name}: {own[0]:.1f} s and {own[1]:.0f} MB; over a plain step, "
                f"{own[0] / plain[0]:.1f} in time and {own[1] / plain[1]:.1f} in memory"
            )
        size, seconds = sum(c[2] for c in costs[mode]), check_seconds(binary, mode)
        print(f"{mode}: {size:.0f} MB, checked in {seconds:.1f} s", flush=True)


def growth(binary: str) -> None:
    def costs(layers: int, tokens: int, ranks: int) -> list[float]:
        name = f"{layers}-{tokens}-{ranks}"
        full = run("shadow", 1, f"{name}-full", layers, tokens, ranks)
        sharded = run("shadow", ranks, f"{name}-sharded", layers, tokens, ranks)
        return [full[0] + sharded[0], full[2] + sharded[2], check_seconds(binary, name)]

    base = costs(8, 256, 2)
    for name, sizes in (
        ("layers", (80, 256, 2)),
        ("tokens", (8, 2560, 2)),
        ("ranks", (8, 256, 20)),
    ):
        ratios = [large / small for large, small in zip(costs(*sizes), base, strict=True)]
        print(
            "ten times the {}: capture {:.1f}, files {:.1f}, check {:.1f}".format(name, *ratios),
            flush=True,
        )


if __name__ == "__main__":
    SCRIPT = os.path.abspath(__file__)
    if sys.argv[1] == "rank":
        rank_main(*sys.argv[2:])
        sys.exit()
    shardiff = os.path.abspath(sys.argv[1])
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        whole_model(shardiff) if sys.argv[2] == "model" else growth(shardiff)
