"""How the time of `check` grows with the tokens, where it has to look for a cause.

    faulty_runs.py SHARDIFF [PATTERN...] [--tokens 400] [--keep FOLDER]

Each fault is planted in a one-block language model with four token ids, so that most rows repeat.
It prints processor seconds for one sequence of that many tokens, and of ten times as many.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
from fnmatch import fnmatch
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "python"))
import shardiff

WIDTH, HEADS, IDS = 32, 2, 4
FAULTS = [
    "none", "activation", "residual", "columns", "window", "shifted_mask", "rotation", "positions",
    "scale", "heads", "values", "gradient", "targets", "token_weights", "one_logit",
]  # fmt: skip
KINDS = ["twins", "no_twins", "no_rotation", "one_id", "bf16_no_twins"]


def rotate(x: Tensor, positions: Tensor) -> Tensor:
    angles = positions[:, None] * 100 ** -torch.linspace(0, 1, x.shape[-1] // 2)
    left, right = x.chunk(2, -1)
    cos, sin = angles.cos().to(x), angles.sin().to(x)
    return torch.cat([left * cos - right * sin, right * cos + left * sin], -1)


class Block(nn.Module):
    def __init__(self, fault: str, rotates: bool) -> None:
        super().__init__()
        self.fault, self.rotates = fault, rotates
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 64), nn.GELU(), nn.Linear(64, WIDTH))

    def attend(self, x: Tensor) -> Tensor:
        fault, positions = self.fault, torch.arange(x.shape[1])
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        if self.rotates:
            q, k = rotate(q, positions), rotate(k, positions + 3 * (fault == "rotation"))
        behind = positions[:, None] - positions
        visible = behind >= (-1 if fault == "shifted_mask" else 0)
        visible &= behind < len(positions) // (3 if fault == "window" else 1)
        k, v = (t.flip(1) if fault == "heads" else t for t in (k, v))
        v = v.tanh() if fault == "values" else v
        y = F.scaled_dot_product_attention(
            q, k, v, visible, scale=0.3 if fault == "scale" else 0.25
        )
        result: Tensor = self.out(y.transpose(1, 2).flatten(2))
        return result

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attend(x)
        y: Tensor = self.mlp(x)
        if self.fault in ("activation", "one_logit"):
            y = y + 0.01 * y.square()
        if self.fault == "gradient":
            y = y + 0.1 * (y.square() - y.square().detach())
        y = y.roll(1, 1) if self.fault == "residual" else y
        return (x + y).roll(1, -1) if self.fault == "columns" else x + y


class Model(nn.Module):
    def __init__(self, fault: str, rotates: bool, tokens: int, logits: int) -> None:
        super().__init__()
        self.fault, self.embedding = fault, nn.Embedding(IDS, WIDTH)
        self.positions = nn.Embedding(2 * tokens, WIDTH)
        self.block, self.head = Block(fault, rotates), nn.Linear(WIDTH, logits)

    def forward(self, ids: Tensor, adds_positions: bool) -> Tensor:
        x = self.embedding(ids)
        if adds_positions:
            count = ids.shape[1]
            x = x + self.positions(torch.arange(count) + count * (self.fault == "positions"))
        logits: Tensor = self.head(self.block(x))
        return logits


def capture(folder: Path, case: str, kind: str, tokens: int, is_faulty: bool) -> None:
    torch.manual_seed(0)
    fault = case if is_faulty else "none"
    model = Model(fault, kind != "no_rotation", tokens, 1 if case == "one_logit" else 40)
    ids = torch.randint(1 if kind == "one_id" else IDS, (1, tokens))
    targets = torch.randint(40, (tokens,)).roll(int(fault == "targets"))
    has_twins = "no_twins" not in kind
    model.to(torch.bfloat16 if "bf16" in kind else torch.float32)
    weights = 1 + torch.arange(tokens) % 2 * (fault == "token_weights")
    with shardiff.capture(model, folder, shadow=has_twins, compact=has_twins):
        logits = model(ids, case == "positions")[0].float()
        if case == "one_logit":
            losses = (logits[:, 0] - targets).square()
        else:
            losses = F.cross_entropy(logits, targets, reduction="none")
        (losses * weights).mean().backward()


def seconds_of(binary: str, folder: Path) -> tuple[float, str]:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    command = [binary, "check", str(folder / "a"), str(folder / "b"), "--json", "-"]
    report = json.loads(subprocess.run(command, capture_output=True).stdout)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    causes = [cause["name"] for cause in report["causes"] if cause["verdict"] != "rounding"]
    seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return seconds, " ".join([report["verdict"], *causes[:1]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary")
    parser.add_argument("patterns", nargs="*", default=["*"])
    parser.add_argument("--tokens", type=int, default=400)
    parser.add_argument("--keep", type=Path, help="keep the captures here, and use them again")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for case, kind in ((case, kind) for case in FAULTS for kind in KINDS):
            if not any(fnmatch(f"{case}/{kind}", pattern) for pattern in options.patterns):
                continue
            results = []
            for tokens in (options.tokens, 10 * options.tokens):
                folder = (options.keep or Path(scratch)) / f"{case}-{kind}-{tokens}"
                for side in () if folder.exists() else ("a", "b"):
                    capture(folder / side, case, kind, tokens, is_faulty=side == "b")
                results.append(seconds_of(options.binary, folder))
            (small, _), (large, said) = results
            print(f"{case + '/' + kind:26} {small:6.3f} {large:7.3f} {large / small:5.1f}x  {said}")


if __name__ == "__main__":
    main()
