"""Counts what the plain run says of correct compilations, and of seeded faults in Inductor's code.

    miscompiles.py [FAULTS]

It needs PyTorch, transformers and a C++ compiler. SHARDIFF may name the binary.
"""

import itertools
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "python"))
import shardiff

SCRIPT = Path(__file__).with_name("compiled_models.py")
MODELS = ("llama", "gpt2", "conv", "encoder", "experts")
LEAST_CHANGE = 1e-3
ALL_NOISE = 1e-5  # of the largest gradient, as that of a bias before BatchNorm is


def run(*words: object) -> None:
    subprocess.run([sys.executable, *map(str, words)], check=True, capture_output=True)


def verdict_of_plain_run(folder: Path, *arguments: object) -> tuple[str, float | None]:
    run("-m", "shardiff", "record", "--plain", folder, SCRIPT, *arguments)
    report = shardiff.check(folder, folder)
    plain_runs = report["step"].get("plain_runs", [])
    return report["verdict"], plain_runs[0]["sensitivity"] if plain_runs else None


def gradients(scratch: Path, model: str, seed: int) -> list[torch.Tensor]:
    run(SCRIPT, model, "float32", seed, scratch / "gradients.pt")
    found: list[torch.Tensor] = torch.load(scratch / "gradients.pt")
    return found


def largest_change(right: list[torch.Tensor], wrong: list[torch.Tensor]) -> float:
    least = ALL_NOISE * max(float(each.norm()) for each in right)
    pairs = zip(right, wrong, strict=True)
    return max(
        float((a - b).norm().nan_to_num(1e9) / a.norm()) for a, b in pairs if a.norm() > least
    )


def main(scratch: Path, faults: int) -> None:
    for model, dtype in itertools.product(MODELS, ("float32", "bfloat16")):
        run("-m", "shardiff", "record", scratch / model / dtype, SCRIPT, model, dtype)
        print(
            model, dtype, *verdict_of_plain_run(scratch / model / dtype, model, dtype), flush=True
        )
    right, verdicts = {model: gradients(scratch, model, 0) for model in MODELS}, Counter[str]()
    for seed, model in enumerate(itertools.cycle(MODELS), 1):
        if verdicts.total() == faults:
            break
        change = largest_change(right[model], gradients(scratch, model, seed))
        if change >= LEAST_CHANGE:
            verdict, _ = verdict_of_plain_run(scratch / model / "float32", model, "float32", seed)
            verdicts[verdict] += 1
            print(f"{model}, seed {seed}: a gradient moves by {change:.2g}: {verdict}", flush=True)
    print(dict(verdicts))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder), int(sys.argv[1]) if len(sys.argv) > 1 else 30)
