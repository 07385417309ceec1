"""Captures a step with each SDPA kernel, and checks it against the same step with the math form.

    capture_attention.py SHARDIFF FOLDER [DEVICE]

The twins must agree, with none lost. A kernel that the device lacks is named and left out.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "python"))
import shardiff

KERNELS = (SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION)


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(256), nn.Linear(256, 768), nn.Linear(256, 256)
        self.scale = 0.125

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).view(2, -1, 3, 4, 64).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=self.scale)
        result: Tensor = x + self.out(y.transpose(1, 2).flatten(2))
        return result


def capture_step(folder: Path, device: str, kernel: SDPBackend, factor: float = 1) -> None:
    torch.manual_seed(0)
    first, second = Attention(), Attention()
    second.scale *= factor
    model = nn.Sequential(first, second).to(device, torch.bfloat16)
    x = torch.randn(2, 72, 256).to(device, torch.bfloat16)
    with sdpa_kernel(kernel), shardiff.capture(model, folder):
        model(x).float().square().mean().backward()


def is_available(kernel: SDPBackend, device: str) -> bool:
    x = torch.ones(2, 4, 72, 64, device=device, dtype=torch.bfloat16, requires_grad=True)
    try:
        with sdpa_kernel(kernel):
            F.scaled_dot_product_attention(x, x, x, is_causal=True)
    except RuntimeError:
        return False
    return True


def main() -> int:
    os.environ["SHARDIFF"], records = os.path.abspath(sys.argv[1]), Path(sys.argv[2])
    device = sys.argv[3] if len(sys.argv) > 3 else "cuda"
    outcomes = []
    with tempfile.TemporaryDirectory() as scratch:
        math, fused = Path(scratch) / "math", Path(scratch) / "fused"
        capture_step(math, device, SDPBackend.MATH)
        for kernel in KERNELS:
            if not is_available(kernel, device):
                print(f"{kernel.name}: not available on {device}")
                continue
            for factor, want in ((1, ("rounding", None)), (1.0001, ("defect", "1"))):
                capture_step(fused, device, kernel, factor)
                report = shardiff.check(math, fused)
                name = f"capture-{kernel.name.lower()}-{factor}.json"
                (records / name).write_text(json.dumps(report))
                said, lost = (
                    (report["verdict"], report["first_faulty"]),
                    report["step"]["lost_twins"],
                )
                outcomes.append(said == want and not lost)
                print(f"{kernel.name}, scale times {factor}: {said}, lost twins: {lost}")
    return 0 if outcomes and all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
