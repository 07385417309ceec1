"""Counts shardiff's false alarms, misses and wrong causes on cases that PyTorch computes.

    python benchmarks/verdicts/score.py build/shardiff [--correct N] [--faults N] [--no-models]

Needs PyTorch and safetensors, and for the pretrained models transformers. Every case follows from
its seed, which is printed with each one that goes wrong: --seed S --keep DIR saves that one.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from random import Random
from typing import Any

import clipping
import torch
from faults import EXTENTS, FAULTS, Sharded, scale_fault
from kernels import FORMS, SUMS, Case, correct_case
from layers import CUTS, DTYPES, Layer, draw_layer
from pretrained import MODELS, pretrained_layers
from safetensors.torch import save_file

Report = dict[str, Any]
# The last three fail the benchmark, though wrong causes only beyond a share.
WORDS = ("right", "inaccurate kernel", "below the power", "wrong cause", "false alarm", "missed")
OPERANDS = ("input", "weight", "bias", "grad_output")
LEAST_RIGHT_CAUSES = 0.97


@dataclass
class Outcome:
    group: str
    word: str
    detail: str = ""
    has_cause: bool = False


@dataclass
class Trial:
    """Makes and judges the cases of one seed."""

    shardiff: str
    seed: str
    keep: Path | None = None

    def __post_init__(self) -> None:
        self.dice = Random(self.seed)

    def check(self, case: Case) -> Report:
        with tempfile.TemporaryDirectory() as scratch:
            folder = self.keep or Path(scratch)
            paths = [
                folder / name for name in ("full", *(f"rank{r}" for r in range(len(case.ranks))))
            ]
            for path, tensors in zip(paths, [case.full, *case.ranks], strict=True):
                save_file(
                    {name: t.detach().contiguous().clone() for name, t in tensors.items()}, path
                )
            command = [self.shardiff, "check", case.op, *map(str, paths), *case.flags]
            if self.keep:
                print(*command)
            done = subprocess.run([*command, "--json", "-"], capture_output=True, text=True)
        report: Report = json.loads(done.stdout or sys.exit(f"{self.seed}: {done.stderr}"))
        return report | {"status": done.returncode}

    def outcome(
        self, group: str, word: str, case: Case, report: Report, has_cause: bool = False
    ) -> Outcome:
        wrong = [
            t["name"] for t in report["tensors"] if t["verdict"] not in ("identical", "rounding")
        ]
        detail = f"{self.seed}: {case.label}: {report['verdict']} {causes_in(report)} {wrong[:4]}"
        return Outcome(group, word, detail, has_cause)

    def sharding_of(self, layer: Layer) -> str:
        return self.dice.choice(["column", "row"]) if layer.kind == "linear" else "tokens"

    def correct(self, group: str, case: Case) -> list[Outcome]:
        # fp16 really can overflow, and that is no correct case.
        if not all(t.isfinite().all() for side in (case.full, *case.ranks) for t in side.values()):
            return []
        # Nor is one with nothing but zeros to judge, which is rightly inconclusive.
        if not any(t.any() for name, t in case.full.items() if name not in OPERANDS):
            return []
        report = self.check(case)
        blamed = {
            t["name"] for t in report["tensors"] if t["verdict"] not in ("identical", "rounding")
        }
        word = "inaccurate kernel" if blamed and blamed <= case.inaccurate else "false alarm"
        return [self.outcome(group, word if report["status"] else "right", case, report)]

    def correct_layer(self, group: str, layer: Layer, sharding: str, ranks: int) -> list[Outcome]:
        first, second = self.dice.choices([*FORMS[layer.kind]], k=2)
        steps = self.dice.choice([1, 1, 1, 4]) if layer.kind == "linear" else 1
        order = self.dice.choice([*SUMS])
        return self.correct(
            group, correct_case(layer, sharding, ranks, (first, second), order, steps)
        )

    def drawn_correct(self) -> list[Outcome]:
        kind = self.dice.choice(["linear"] * 4 + ["layernorm", "rmsnorm"] * 2 + ["clip"])
        if kind == "clip":
            return self.correct("correct: clip", clipping.clip_case(self.dice))
        layer = draw_layer(self.dice, kind)
        return self.correct_layer(
            f"correct: {kind}", layer, self.sharding_of(layer), self.dice.choice([2, 3, 4, 8, 16])
        )

    def faulty(self, group: str, case: Case, cause: str | None, above_power: bool) -> list[Outcome]:
        if not all(t.isfinite().all() for side in case.ranks for t in side.values()):
            return []
        report = self.check(case)
        if report["status"] != 1:
            word = "missed" if above_power else "below the power"
            return [self.outcome(group, word, case, report, cause is not None and above_power)]
        right = cause is None or causes_in(report)[:1] == [cause]
        return [
            self.outcome(
                group, "right" if right else "wrong cause", case, report, cause is not None
            )
        ]

    def scale_error(self, job: Sharded) -> list[Outcome]:
        """From a third of the size that the correct run's report would find, to 30 times it."""
        clean = job.case()
        report = self.check(clean)
        extent = self.dice.choice([*EXTENTS])
        candidates = [
            (tensor["name"], power)
            for tensor in report["tensors"]
            if (power := power_of(tensor)[EXTENTS[extent]]) < 0.5
            and (extent != "one rank" or tensor["name"] in CUTS[job.sharding])
        ]
        if report["status"] or not candidates:
            return []
        name, power = self.dice.choice(candidates)
        times = self.dice.choice([1 / 3, 1, 1, 3, 30])
        case = scale_fault(job, name, extent, min(times * power, 0.6), self.dice)
        if differs_by(clean, case, name) == 0:
            return []
        case.label += f"; {name} off by {times:.2g} x {power:.2g}"
        cause = "wrong-scale" if extent in ("one rank", "everything") else None
        return self.faulty(f"a scale error in {extent}", case, cause, times >= 1)

    def named_fault(self, name: str, job: Sharded) -> list[Outcome]:
        clean, case = job.case(), FAULTS[name].plant(job, self.dice)
        report = self.check(clean)
        if report["status"]:
            return []
        # A fault in the operands needs no reference, so it must always be found.
        operands = [n for n in job.layer.operands if differs_by(clean, case, n) > 0]
        above = bool(operands) or any(
            differs_by(clean, case, tensor["name"]) > power_of(tensor)["element"]
            for tensor in report["tensors"]
        )
        return self.faulty(name, case, FAULTS[name].cause, above)

    def fault_in(self, layer: Layer, ranks: int) -> list[Outcome]:
        sharding = self.sharding_of(layer)
        job = Sharded(layer, sharding, ranks)
        names = [
            name
            for name, fault in FAULTS.items()
            if sharding in fault.shardings
            and (layer.dtype == torch.float32 or not fault.only_fp32)
            and ("bias" in layer.operands or not fault.needs_bias)
        ]
        return (
            self.scale_error(job)
            if self.dice.random() < 0.5
            else self.named_fault(self.dice.choice(names), job)
        )

    def drawn_fault(self) -> list[Outcome]:
        kind = self.dice.choice(["linear"] * 12 + ["layernorm", "rmsnorm"] * 3 + ["clip"])
        if kind == "clip":
            name = self.dice.choice([*clipping.FAULTS])
            return self.faulty(
                f"clip: {name}", clipping.clip_case(self.dice, name), clipping.FAULTS[name], True
            )
        ranks = self.dice.choice([2, 4, 8])
        return self.fault_in(evenly_divisible(draw_layer(self.dice, kind, least=16), ranks), ranks)

    def real_layer(self, layer: Layer, use: str) -> list[Outcome]:
        if use == "fault":
            return self.fault_in(evenly_divisible(layer, 4), 4)
        sharding = use if layer.kind == "linear" else "tokens"
        return self.correct_layer(
            "correct: pretrained", layer, sharding, self.dice.choice([2, 4, 8])
        )

    def pretrained(self, number: int) -> list[Outcome]:
        """Every layer of one model in one dtype, or the one case that the seed goes on to name."""
        layers = pretrained_layers(MODELS[number % len(MODELS)], DTYPES[number // len(MODELS)])
        outcomes = []
        for (place, layer), use in product(enumerate(layers), ("column", "row", "fault")):
            seed = f"model:{number}:{place}:{use}"
            if self.seed in (seed, f"model:{number}"):
                outcomes += Trial(self.shardiff, seed, self.keep).real_layer(layer, use)
        return outcomes

    def run(self) -> list[Outcome]:
        torch.set_num_threads(1)
        torch.manual_seed(self.dice.getrandbits(32))
        kind, number, *_ = self.seed.split(":")
        if kind == "model":
            return self.pretrained(int(number))
        return self.drawn_correct() if kind == "correct" else self.drawn_fault()


def causes_in(report: Report) -> list[str]:
    return [cause["name"] for cause in report["causes"] if cause["verdict"] != "rounding"]


def power_of(tensor: dict[str, Any]) -> dict[str, float]:
    error = tensor["error"]["sharded"]
    if error is None:
        return dict.fromkeys(EXTENTS.values(), math.inf)
    return {
        key: float(size)
        for key, size in (error["detects_in"] | {"whole": error["detects"]}).items()
    }


def differs_by(clean: Case, faulty: Case, name: str) -> float:
    """The largest difference in one element, over the tensor's rms value."""
    pairs = [
        (a[name].double(), b[name].double())
        for a, b in zip(clean.ranks, faulty.ranks, strict=True)
        if name in a
    ]
    return max(float((a - b).abs().max()) for a, b in pairs) / float(
        clean.full[name].double().square().mean().sqrt() + 1e-300
    )


def evenly_divisible(layer: Layer, ranks: int) -> Layer:
    """Cut down so that shards, and halves of them, are of one size and can change places."""
    step = 2 * ranks
    cut = {
        n: t[tuple(slice(size - size % step) for size in t.shape)].contiguous()
        for n, t in layer.operands.items()
    }
    return Layer(layer.kind, cut, layer.label, layer.eps)


def summarise(outcomes: list[Outcome]) -> bool:
    counts = Counter((outcome.group, outcome.word) for outcome in outcomes)
    for outcome in outcomes:
        if outcome.word in WORDS[3:]:
            print(f"{outcome.word}, {outcome.group}, {outcome.detail}")
    print(f"{'':32}{'cases':>7}", *(f"{word:>17}" for word in WORDS))
    for group in sorted({group for group, _ in counts}):
        row = [counts[group, word] for word in WORDS]
        print(f"{group:32}{sum(row):7}", *(f"{count:17}" for count in row))
    correct = sum(outcome.group.startswith("correct") for outcome in outcomes)
    named = [outcome.word == "right" for outcome in outcomes if outcome.has_cause]
    alarms, misses = (sum(outcome.word == word for outcome in outcomes) for word in WORDS[4:])
    print(f"{correct} correct cases: {alarms} false alarms")
    print(f"{len(outcomes) - correct} faults: {misses} missed")
    print(f"{len(named)} faults with a cause: the right one for {sum(named)}")
    return alarms + misses == 0 and sum(named) >= LEAST_RIGHT_CAUSES * len(named)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("shardiff", type=os.path.abspath)
    parser.add_argument("--correct", type=int, default=20000)
    parser.add_argument("--faults", type=int, default=3000)
    parser.add_argument("--first", type=int, default=0, help="the first seed, for fresh cases")
    parser.add_argument("--no-models", action="store_true")
    parser.add_argument("--seed", help="such as correct:17 or fault:3")
    parser.add_argument("--keep", type=Path)
    options = parser.parse_args()
    seeds = [] if options.no_models else [f"model:{n}" for n in range(len(MODELS) * len(DTYPES))]
    for kind, count in (("fault", options.faults), ("correct", options.correct)):
        seeds += [f"{kind}:{options.first + n}" for n in range(count)]
    if options.seed:
        return 0 if summarise(Trial(options.shardiff, options.seed, options.keep).run()) else 1
    # The cases run side by side, so each gets one thread.
    os.environ.update(SHARDIFF_THREADS="1", OPENBLAS_NUM_THREADS="1")
    with get_context("spawn").Pool(len(os.sched_getaffinity(0))) as pool:
        batches = pool.map(
            Trial.run, [Trial(options.shardiff, seed) for seed in seeds], chunksize=1
        )
    return 0 if summarise([outcome for batch in batches for outcome in batch]) else 1


if __name__ == "__main__":
    sys.exit(main())
