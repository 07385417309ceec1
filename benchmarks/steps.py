"""What capturing and checking a training step cost.

    steps.py SHARDIFF (model | growth | verify)

`model` is SmolLM2-135M in bf16 at 128 tokens, in one process and on 3 tensor-parallel ranks. It
needs transformers.
"""

import itertools
import json
import os
import resource
import runpy
import subprocess
import sys
import tempfile
import time
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PACKAGE = Path(__file__).resolve().parents[1] / "python"
EXAMPLE = str(PACKAGE.parent / "examples" / "train.py")


def capture_for(mode: str, model: Any, folder: str) -> AbstractContextManager[object]:
    if mode in ("plain", "fp64"):
        return nullcontext()
    capture = import_module("shardiff").capture
    manager: AbstractContextManager[object] = capture(model, folder, compact=mode == "compact")
    return manager


def small_step(rank: int, layers: int, tokens: int, world: int, batches: int) -> tuple[Any, Any]:
    """Data-parallel blocks with no attention, whose square would hide the rest."""
    import torch
    from torch import nn

    torch.manual_seed(0)
    blocks = [(nn.LayerNorm(128), nn.Linear(128, 128), nn.GELU()) for _ in range(layers)]
    model, x = (
        nn.Sequential(*(m for b in blocks for m in b)),
        torch.randn(batches, world, tokens, 128),
    )
    own = x[:, rank] if torch.distributed.is_initialized() else x

    def step() -> None:
        model.zero_grad()
        for batch in own:
            model(batch).square().sum().backward()
        for parameter in model.parameters() if torch.distributed.is_initialized() else ():
            torch.distributed.all_reduce(parameter.grad)

    return model, step


def pretrained_step(world: int, is_wide: bool) -> tuple[Any, Any]:
    import torch

    plan = {"tp_plan": "auto"} if world > 1 else {}
    loader = import_module("transformers").AutoModelForCausalLM
    model = loader.from_pretrained(
        MODEL, dtype=torch.float64 if is_wide else torch.bfloat16, **plan
    )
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
        small_step(rank, *map(int, sizes)) if sizes else pretrained_step(world, mode == "fp64")
    )
    step()
    import_module("torch._dynamo")  # which the first capture would otherwise pay for
    times = []
    for _ in range(2):
        model.zero_grad()
        began = time.process_time()
        with capture_for(mode, model, folder):
            step()
        times.append(time.process_time() - began)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
    print(json.dumps([min(times), peak]))


def run(mode: str, world: int, folder: str, *sizes: int) -> tuple[float, float, float]:
    """Over all ranks: the seconds of processor time, and the megabytes of memory and of files."""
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
    return sum(cost[0] for cost in costs), sum(cost[1] for cost in costs), size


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
        for mode in ("plain", "fp64", "shadow")
    }
    for number, name in enumerate(("1 process", "3 ranks")):
        plain, wide, own = (each[number] for each in costs.values())
        print(
            f"{name}: plain {plain[0]:.2f} s, fp64 {wide[0]:.2f} s, captured {own[0]:.1f} s: "
            f"{own[0] / (plain[0] + wide[0]):.2f} times both. "
            f"{own[1] / plain[1]:.1f} times the plain step's memory"
        )
    size, seconds = sum(each[2] for each in costs["shadow"]), check_seconds(binary, "shadow")
    print(f"both captures: {size:.0f} MB, checked in {seconds:.2f} s", flush=True)


def example_for(steps: int) -> None:
    """Runs the README's example, and ends it after that many steps."""
    from torch.optim.optimizer import register_optimizer_step_post_hook

    done = itertools.count(1)
    register_optimizer_step_post_hook(lambda *_: os._exit(0) if next(done) == steps else None)
    runpy.run_path(EXAMPLE, run_name="__main__")


def verify(binary: str) -> None:
    torchrun = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    launchers = [[sys.executable, *torchrun.split()], [sys.executable]]
    env = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}

    def seconds(*command: str) -> float:
        began = time.perf_counter()
        subprocess.run(command, env=env, capture_output=True, check=False)
        return time.perf_counter() - began

    steps = "2"
    own = seconds(binary, "verify", "--steps", steps, "--", *launchers[0], EXAMPLE)
    plain = sum(seconds(*launcher, SCRIPT, "example", steps) for launcher in launchers)
    print(f"verify: {own:.1f} s, against {plain:.1f} s: {own / plain:.2f} times")


def growth(binary: str) -> None:
    @cache
    def costs(layers: int, tokens: int, ranks: int, batches: int) -> list[float]:
        name = f"{layers}-{tokens}-{ranks}-{batches}"
        full = run("shadow", 1, f"{name}-full", layers, tokens, ranks, batches)
        sharded = run("shadow", ranks, f"{name}-sharded", layers, tokens, ranks, batches)
        return [full[0] + sharded[0], full[2] + sharded[2], check_seconds(binary, name)]

    usual = (8, 256, 2, 1)
    for name, start, sizes in (
        ("layers", usual, (80, 256, 2, 1)),
        ("tokens", usual, (8, 2560, 2, 1)),
        ("ranks", usual, (8, 256, 20, 1)),
        ("micro-batches", (8, 16, 2, 8), (8, 16, 2, 80)),
    ):
        ratios = [large / small for large, small in zip(costs(*sizes), costs(*start), strict=True)]
        print(
            "ten times the {}: capture {:.1f}, files {:.1f}, check {:.1f}".format(name, *ratios),
            flush=True,
        )


if __name__ == "__main__":
    SCRIPT = os.path.abspath(__file__)
    if sys.argv[1] == "rank":
        rank_main(*sys.argv[2:])
        sys.exit()
    if sys.argv[1] == "example":
        example_for(int(sys.argv[2]))
        sys.exit()
    shardiff = os.path.abspath(sys.argv[1])
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        {"model": whole_model, "growth": growth, "verify": verify}[sys.argv[2]](shardiff)
