"""Gives two builds the same varied commands, and lists every answer that the second changed.

    python benchmarks/same_answers.py OLD NEW [--runs N] [--also FILE]

An answer is the exit status, the printed report and every field of the JSON report. The second
build may add fields. FILE holds further commands, one a line, without the program's name.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from random import Random
from typing import Any

CONFIGS = Path(__file__).resolve().parents[1] / "configs"
PRECISION = "low-precision-operands low-precision-reduction"
LINEAR_FAULTS = (
    f"{PRECISION} low-precision-accumulation missing-reduction wrong-scale wrong-scale=1.01 "
    "shard-order duplicate-shard inputs-differ aliased-weight"
)
NORM_FAULTS = (
    f"{PRECISION} missing-reduction wrong-scale local-statistics wrong-epsilon wrong-epsilon=3e-3 "
    "replicas-disagree inputs-differ out-of-range"
)
CLIP_FAULTS = "missing-reduction wrong-scale double-count low-precision-reduction"
FAULTS = {
    "row-linear": f"{LINEAR_FAULTS} bias-per-rank replicas-disagree out-of-range",
    "column-linear": f"{LINEAR_FAULTS} replicas-disagree out-of-range",
    "layernorm": NORM_FAULTS,
    "rmsnorm": NORM_FAULTS,
    "clip": f"{CLIP_FAULTS} replicas-disagree out-of-range",
    "grad-sync": f"{CLIP_FAULTS} shard-order duplicate-shard",
    "block": f"{LINEAR_FAULTS} bias-per-rank wrong-epsilon double-count",
}
LINEAR_FORMS = (
    "sequence-parallel,gather-output,sharded.bias separate,bias rank0,bias none,invariant,overlap,"
    "micro-batches 3,main-grad fp32,fuse-accumulation,reduce-dtype fp32,sharded.tf32,allow tf32,"
    "sharded.split-k 4 --split-grain 8 --split-scheme in-place,accumulate fp16,dtype e4m3,"
    "backend sim:h100,backend sim:a100,out-dtype fp32,sample 100,algo ordered"
)
NORM_FORMS = "split hidden,sharded.norm apex,norm llama,eps 1e-6,unit-gain,main-grad fp32,scale .02"
CLIP_FORMS = "sharded.clip megatron,clip megatron,norm-type 1,norm-type inf,max-norm 1e6"
FORMS = {
    "row-linear": LINEAR_FORMS,
    "column-linear": LINEAR_FORMS,
    "layernorm": NORM_FORMS,
    "rmsnorm": NORM_FORMS,
    "clip": f"{CLIP_FORMS},pipeline 2,parameters w:7x33:dim1",
    "grad-sync": f"{CLIP_FORMS},shard-size 2,shard-size 4 --node-size 2,micro-batches 2,"
    "loss-scale 1024,pre-divide=false,main-grad fp32",
    "block": "post-norm,block-norm rmsnorm,sequence-parallel,invariant,sharded.bias separate",
}
SIZES = {
    "tokens": (1, 7, 16, 48),
    "in": (24, 50, 384),
    "out": (24, 96),
    "hidden": (48, 98),
    "ffn": (96,),
    "vocab": (96,),
    "elements": (50, 1536),
    "ranks": (1, 2, 3, 4, 4, 8),
    "dtype": ("fp32", "fp32", "tf32", "fp16", "bf16", "bf16"),
    "data": ("normal",) * 5 + ("uniform", "xavier", "outliers", "constant", "integers"),
    "order": ("ring", "tree", "sequential", "pairwise"),
}
OWN_SIZES = {
    "row-linear": "tokens in out",
    "column-linear": "tokens in out",
    "layernorm": "tokens hidden",
    "rmsnorm": "tokens hidden",
    "clip": "elements",
    "grad-sync": "elements",
    "block": "tokens hidden ffn vocab",
}
# Each list runs in a folder of its own, so that later commands find what earlier ones wrote.
STUDIES = [
    ["algos --backend sim:h100 --tokens 16 --in 200 --out 64 --ranks 2"],
    ["algos row-linear --backend sim:a100 --tokens 8 --in 256 --out 24 --fail-on bits"],
    ["run row-linear --backend cpu --trials 20 --fail-on tolerance --dtype fp16"],
    ["run grad-sync --backend cpu --inject missing-reduction --elements 64 --shrink"],
    ["doctor --backend cpu"],
    [f"check clip --norms 1.8731 {n} --ranks 4 --dtype bf16" for n in (1.87, 3.7462, 1, "inf")],
    [
        f"sweep {CONFIGS / 'sweep-small.json'} --backend cpu --seed 0 --dir a",
        f"sweep {CONFIGS / 'sweep-small.json'} --backend sim:h100 --seed 0 --dir b",
        "diff a b",
    ],
    *([f"run {path} --backend cpu --trials 2"] for path in sorted(CONFIGS.glob("[acdn]*.json"))),
]


def drawn_commands(seed: int) -> list[str]:
    dice = Random(seed)
    op = dice.choice([*FAULTS])
    flags = {
        key: dice.choice(SIZES[key]) for key in f"{OWN_SIZES[op]} ranks dtype data order".split()
    }
    forms = dice.sample(FORMS[op].split(","), dice.choice([0, 1, 2]))
    if dice.random() < 0.6:
        forms.append(f"inject {dice.choice(FAULTS[op].split())}")
    words = [*(f"{key} {value}" for key, value in flags.items()), *forms]
    run = f"run {op} --backend cpu --seed {seed} --" + " --".join(words)
    files = "full.safetensors " + " ".join(f"rank{r}.safetensors" for r in range(8))
    then = dice.choice([f"check {op} {files}"] * 3 + [f"compare {files}", "replay before.json"])
    return [f"{run} --save .", then] if dice.random() < 0.6 else [run]


def answers(binary: str, commands: list[str]) -> list[dict[str, Any]]:
    found = []
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder) / "report.json"
        for command in commands:
            words = [
                word
                for word in shlex.split(command)
                if not word.startswith("rank") or (Path(folder) / word).exists()
            ]
            done = subprocess.run(
                [binary, *words, "--json", report.name], cwd=folder, capture_output=True, text=True
            )
            found.append({"status": done.returncode, "text": done.stdout.splitlines()})
            if report.exists():
                lines = report.read_text().replace("}\n{", "},{")
                found[-1]["json"] = json.loads(f"[{lines}]")
                report.rename(Path(folder) / "before.json")
    return found


def changes(old: Any, new: Any, path: str = "") -> Iterator[tuple[str, Any, Any]]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key, value in old.items():
            yield from changes(value, new.get(key, "(absent)"), f"{path}/{key}")
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for one, other in zip(old, new, strict=True):
            yield from changes(one, other, path)
    elif old != new:
        yield path, old, new


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("old", type=os.path.abspath)
    parser.add_argument("new", type=os.path.abspath)
    parser.add_argument("--runs", type=int, default=800)
    parser.add_argument("--also", type=Path)
    options = parser.parse_args()
    jobs = STUDIES + [drawn_commands(seed) for seed in range(options.runs)]
    jobs += [[line] for line in options.also.read_text().splitlines()] if options.also else []
    os.environ.update(SHARDIFF_THREADS="1", OPENBLAS_NUM_THREADS="1")
    statuses: Counter[int] = Counter()
    changed: Counter[str] = Counter()
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        pairs = pool.map(lambda job: (answers(options.old, job), answers(options.new, job)), jobs)
        for job, (before, after) in zip(jobs, pairs, strict=True):
            statuses.update(answer["status"] for answer in before)
            for path, values in {path: rest for path, *rest in changes(before, after)}.items():
                changed[path] += 1
                if changed[path] <= 2:
                    print(path, *job, *(f"  {value!s:.500}" for value in values), sep="\n")
    print(f"{statuses.total()} commands, by exit status {dict(sorted(statuses.items()))}")
    print(f"changed: {dict(changed) or 'nothing'}")
    return 1 if changed else 0


if __name__ == "__main__":
    sys.exit(main())
