"""Times shardiff beside what a user would otherwise run, and prints the ratios.

    python benchmarks/run.py build/shardiff [NAME...]

The names are linear, norm, clip, compare, small, scaling, growth, sample and sweep.
Needs PyTorch and safetensors, about 8 GB of memory and 1 GB of temporary files.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

BASELINE = [sys.executable, str(Path(__file__).resolve().with_name("baseline.py"))]
SHARDIFF = str(Path(sys.argv[1]).resolve())
DOWN_PROJECTION = "row-linear --tokens 512 --in 14336 --out 4096"


@dataclass
class Cost:
    seconds: float
    megabytes: float

    def __str__(self) -> str:
        return f"{self.seconds:.3g} s, {self.megabytes:.0f} MB"


def cost(command: list[str], repeats: int = 1) -> Cost:
    """The best time, with process start, and the peak resident memory."""
    may_differ = command[1] in ("compare", "diff") or "--inject" in command
    costs = []
    for _ in range(repeats):
        start = time.perf_counter()
        child = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
        if child.returncode not in ((0, 1) if may_differ else (0,)):
            sys.exit(f"{command} exited with {child.returncode}")
        costs.append(Cost(time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6))
    return min(costs, key=lambda each: each.seconds)


def shardiff(words: str, repeats: int = 2) -> Cost:
    return cost([SHARDIFF, *words.split()], repeats)


def versus(name: str, ours: Cost, theirs: Cost) -> None:
    print(
        f"{name}: {ours} against {theirs}: {ours.seconds / theirs.seconds:.3g} of the time, "
        f"{ours.megabytes / theirs.megabytes:.2f} of the memory",
        flush=True,
    )


def operator(flags: str, script: str) -> None:
    versus(
        flags,
        shardiff(f"run {flags} --ranks 8 --dtype bf16 --backend cpu"),
        cost([*BASELINE, script]),
    )


def compare() -> None:
    cost([*BASELINE, "write_files", "a", "b"])
    shutil.copy("a", "copy")
    ours = shardiff("compare a b", 5)
    versus("compare / assert_close", ours, cost([*BASELINE, "compare_files", "a", "b"]))
    versus(
        "compare, equal files / cmp", shardiff("compare a copy", 5), cost(["cmp", "a", "copy"], 5)
    )
    versus("compare, files that differ / cmp of equal ones", ours, cost(["cmp", "a", "copy"], 5))
    print(f"compare: {ours.megabytes - 2 * os.path.getsize('a') / 1e6:.0f} MB beyond the mapping")


def small() -> None:
    print(
        "small case:",
        shardiff(
            "run column-linear --tokens 7 --in 26 --out 34 --ranks 2 --dtype fp32 --backend cpu", 10
        ),
    )


def scaling() -> None:
    for op in ("row-linear --in 2048 --out 1024", "layernorm --hidden 4096"):
        large, little = (
            shardiff(f"run {op} --backend cpu --remedies never --tokens {n}") for n in (10240, 1024)
        )
        versus(f"{op}, ten times the tokens", large, little)


def clip_with_a_fault(count: int) -> str:
    parameters = ",".join(f"p{i}:8x8:{('dim0', 'replica')[i % 2]}" for i in range(count))
    return f"run clip --backend cpu --dtype fp32 --inject double-count --parameters {parameters}"


def diff_of_distinct_reports(count: int) -> str:
    shardiff("run row-linear --backend cpu --json one.json", 1)
    report = json.loads(Path("one.json").read_text())
    for i in range(count):
        report["tensors"][0]["hash"]["sharded"] = f"{i:016x}"
        Path(f"{i}.json").write_text(json.dumps(report))
    return "diff " + " ".join(f"{i}.json" for i in range(count))


def growth() -> None:
    for name, command, large, little in (
        ("clip with a fault, parameters", clip_with_a_fault, 3000, 300),
        ("diff, reports", diff_of_distinct_reports, 2000, 200),
        ("grad-sync, ranks", lambda n: f"run grad-sync --backend cpu --ranks {n}", 1024, 102),
    ):
        versus(
            f"{name}: {large} / {little}", shardiff(command(large), 5), shardiff(command(little), 5)
        )


def sample() -> None:
    flags = f"run {DOWN_PROJECTION} --ranks 8 --dtype bf16 --backend cpu"
    versus("--sample 10000 / every element", shardiff(f"{flags} --sample 10000"), shardiff(flags))


def sweep() -> None:
    costs = []
    for seeds in (1000, 100):
        axes = {
            "op": ["column-linear", "row-linear", "layernorm", "rmsnorm", "clip"],
            "dtype": ["fp32", "bf16"],
            "seed": {"from": 1, "to": seeds},
        }
        sizes = {"tokens": 7, "in": 26, "out": 34, "hidden": 34, "elements": 1000, "backend": "cpu"}
        Path("sweep.json").write_text(json.dumps(sizes | {"axes": axes}))
        costs.append(shardiff(f"sweep sweep.json --dir sweep{seeds}", 1))
    versus("sweep of 10,000 cases / of 1,000", *costs)


BENCHMARKS = {
    "linear": lambda: operator(DOWN_PROJECTION, "row_linear"),
    "norm": lambda: operator("layernorm --tokens 8192 --hidden 4096", "layernorm"),
    "clip": lambda: operator("clip --elements 256000000", "clip"),
    "compare": compare,
    "small": small,
    "scaling": scaling,
    "growth": growth,
    "sample": sample,
    "sweep": sweep,
}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for name in sys.argv[2:] or BENCHMARKS:
            BENCHMARKS[name]()
