"""Captures a step with Triton kernels, and checks it against the same step with PyTorch's.

    triton_launches.py SHARDIFF FOLDER [DEVICE]

It must pass at 1e-9, which also measures the device's exp, log and rsqrt in fp64, and must fail
once a fault of 1e-6 is planted in a kernel. The reports go into FOLDER.
"""

# mypy: disable-error-code="import-not-found, untyped-decorator"
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import triton  # type: ignore[import-not-found, import-untyped, unused-ignore]
import triton.language as tl  # type: ignore[import-not-found, import-untyped, unused-ignore]
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "python"))
import shardiff

ROWS, WIDTH = 128, 128
FAULT = 1.000001
# In fp64, three stages of the larger tile need more shared memory than an H100 has.
TILES = [triton.Config({"M": m, "K": 64}, num_stages=3, num_warps=8) for m in (128, 64)]


@triton.autotune(TILES, key=[], do_bench=lambda run, quantiles: [run() or 0] * len(quantiles))
@triton.jit
def product(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    k: tl.int32,
    N: tl.constexpr,
    M: tl.constexpr,
    K: tl.constexpr,
) -> None:
    rows, columns = tl.program_id(0) * M + tl.arange(0, M)[:, None], tl.arange(0, N)[None, :]
    total = tl.full((M, N), 0, tl.float32)
    for first in range(0, k, K):
        inner = first + tl.arange(0, K)
        left, right = (
            tl.load(a + rows * k + inner[None, :]),
            tl.load(b + inner[:, None] * N + columns),
        )
        total = tl.dot(left, right, total)
    tl.store(out + rows * N + columns, total.to(tl.float16))


@triton.jit
def squash(x: tl.tensor, y: tl.tensor, slope: tl.tensor, gain: tl.float32, N: tl.constexpr) -> None:
    at = tl.program_id(0) * N + tl.arange(0, N)
    value = tl.load(x + at).to(tl.float32) * gain
    root = tl.rsqrt(1 + value * value)
    tl.store(y + at, tl.log(1 + tl.exp(value)) + value * root)
    tl.store(slope + at, (1 / (1 + tl.exp(-value)) + root * root * root) * gain)


def multiply(a: Tensor, b: Tensor) -> Tensor:
    out = a.new_empty(len(a), b.shape[1])
    product[lambda tile: (len(a) // tile["M"],)](a.contiguous(), b.contiguous(), out, len(b), WIDTH)
    return out


class Fused(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, gain: float) -> Tensor:
        h = multiply(x, weight)
        y, slope = torch.empty_like(h), torch.empty_like(h)
        squash[(len(h),)](h, y, slope, gain, WIDTH)
        context.save_for_backward(x, weight, slope)
        return y

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, slope = context.saved_tensors
        dh = gradients[0] * slope
        return multiply(dh, weight.T), multiply(x.T, dh), None


class Layer(nn.Module):
    def __init__(self, gain: float | None) -> None:
        """With no gain, it runs PyTorch's kernels."""
        super().__init__()
        self.gain, self.weight = gain, nn.Parameter(torch.randn(WIDTH, WIDTH) / WIDTH**0.5)

    def forward(self, x: Tensor) -> Tensor:
        if self.gain is None:
            h = (x @ self.weight).float() * 0.3
            return (h.exp().log1p() + h * (1 + h * h).rsqrt()).half()
        y: Tensor = Fused.apply(x, self.weight, 0.3 * self.gain)  # type: ignore[no-untyped-call]
        return y


def capture(folder: Path, device: str, gains: list[float | None]) -> Path:
    torch.manual_seed(0)
    model = nn.Sequential(*map(Layer, gains)).to(device, torch.float16)
    x = torch.randn(ROWS, WIDTH).to(device, torch.float16)
    with shardiff.capture(model, folder):
        model(x).float().square().sum(1).mean().backward()
    return folder


def main(binary: str, records: str, device: str = "cuda") -> int:
    os.environ["SHARDIFF"] = os.path.abspath(binary)
    reports = {}
    with tempfile.TemporaryDirectory() as scratch:
        plain = capture(Path(scratch, "plain"), device, [None, None])
        for name, gain in (("correct", 1.0), ("faulty", FAULT)):
            report = reports[name] = shardiff.check(
                plain, capture(Path(scratch, name), device, [1.0, gain])
            )
            Path(records, f"triton-{name}.json").write_text(json.dumps(report))
            print(f"{name}: {report['verdict']}, lost twins: {report['step']['lost_twins']}")
    correct, faulty = reports.values()
    passes = correct["verdict"] == "rounding" and correct["coverage"]["sensitivity"] <= 1e-9
    return 0 if passes and (faulty["verdict"], faulty["first_faulty"]) == ("defect", "1") else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
