"""Captures whole training steps on a device, and checks each against the plainest form of it.

    capture_steps.py SHARDIFF FOLDER [DEVICE [PATTERN]]

Each variant must pass with no twin lost, and must fail once a fault of 0.01% is planted in it.
One that the device lacks is named and left out. The reports go into FOLDER.
"""

import json
import os
import sys
import tempfile
import traceback
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from datetime import timedelta
from fnmatch import fnmatch
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "python"))
import shardiff

VOCABULARY, WIDTH, HEADS, LENGTH, RANKS = 96, 128, 2, 40, 2
LENGTHS = (40, 23, 31, 8)  # of the sequences, before padding
FAULT = 1.0001
KERNELS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
}


@dataclass(frozen=True)
class Step:
    kernel: SDPBackend | None = None  # by default, PyTorch's choice
    mask: str = "causal"  # or "padding", or "none"
    autocast: bool = False
    optimizer: str = "plain"  # or "foreach", or "fused"
    checkpoints: bool = False
    sharded: bool = False
    factor: float = 1  # on the second block's attention

    def plainest(self) -> "Step":
        return Step(SDPBackend.MATH, self.mask, self.autocast)


VARIANTS = {
    f"{name}-{mask}": Step(kernel, mask)
    for name, kernel in KERNELS.items()
    for mask in ("padding", "causal", "none")
} | {
    "autocast": Step(mask="padding", autocast=True),
    "foreach-adamw": Step(optimizer="foreach"),
    "fused-adamw": Step(optimizer="fused"),
    "checkpointing": Step(mask="padding", checkpoints=True),
    "fsdp2": Step(mask="padding", optimizer="foreach", sharded=True),
}


def attend(step: Step, q: Tensor, k: Tensor, v: Tensor, is_token: Tensor) -> Tensor:
    mask = is_token[:, None, None] if step.mask == "padding" else None
    kernel: AbstractContextManager[object] = nullcontext()
    with kernel if step.kernel is None else sdpa_kernel(step.kernel):
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=step.mask == "causal")


class Block(nn.Module):
    def __init__(self, step: Step, factor: float) -> None:
        super().__init__()
        self.step, self.factor = step, factor
        self.norm1, self.norm2 = nn.RMSNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))

    def forward(self, x: Tensor, is_token: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        y = attend(self.step, q * self.factor, k, v, is_token)
        x = x + self.out(y.transpose(1, 2).flatten(2))
        x = x + self.mlp(self.norm2(x))
        return x


class Model(nn.Module):
    def __init__(self, step: Step) -> None:
        super().__init__()
        self.step, self.embedding = step, nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList([Block(step, 1), Block(step, step.factor)])
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, ids: Tensor) -> Tensor:
        x, is_token = self.embedding(ids), ids > 0
        for block in self.blocks:
            if self.step.checkpoints:
                x = checkpoint(block, x, is_token, use_reentrant=False)
            else:
                x = block(x, is_token)
        logits: Tensor = self.head(x)
        return logits


def train(step: Step, folder: Path, device: str) -> None:
    """Two steps, so that the second shows the optimizer's state."""
    torch.manual_seed(0)
    model = Model(step).to(device, torch.float32 if step.autocast else torch.bfloat16)
    ids = torch.randint(1, VOCABULARY, (len(LENGTHS), LENGTH))
    ids = (ids * (torch.arange(LENGTH) < torch.tensor(LENGTHS)[:, None])).to(device)
    if step.sharded:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        policy = MixedPrecisionPolicy(reduce_dtype=torch.float32)
        mesh = init_device_mesh(device, (RANKS,))
        for module in (*model.blocks, model):
            fully_shard(module, mesh=mesh, mp_policy=policy)
        ids = ids.chunk(RANKS)[dist.get_rank()]
    options = {"foreach": step.optimizer == "foreach", "fused": step.optimizer == "fused"}
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, **options)  # type: ignore[arg-type]
    with shardiff.capture(model, folder):
        for _ in range(2):
            optimizer.zero_grad()
            with torch.autocast(device, torch.bfloat16, enabled=step.autocast):
                logits = model(ids).float().flatten(0, 1)
            total = F.cross_entropy(logits, ids.flatten(), ignore_index=0, reduction="sum")
            (total / len(ids)).backward()  # type: ignore[no-untyped-call]
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()


def run_rank(rank: int, steps: dict[Path, Step], scratch: Path, device: str) -> None:
    if device == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
        if torch.cuda.device_count() < RANKS:
            # NCCL lets two ranks share a GPU only if each claims a host of its own.
            os.environ.update(NCCL_HOSTID=f"shardiff-{rank}", NCCL_NET="Socket")
            os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", NCCL_NVLS_ENABLE="0")
            os.environ.update(NCCL_P2P_DISABLE="1", NCCL_SHM_DISABLE="1")
    backend, store = "nccl" if device == "cuda" else "gloo", f"file://{scratch}/store"
    dist.init_process_group(backend, store, timedelta(seconds=60), RANKS, rank)
    dist.all_reduce(torch.ones(1, device=device))
    (scratch / "connected").touch()
    for folder, step in steps.items():
        train(step, folder, device)
    dist.destroy_process_group()


def has_kernel(step: Step, device: str) -> bool:
    x = torch.ones(2, HEADS, LENGTH, WIDTH // HEADS, dtype=torch.bfloat16).to(device)
    try:
        attend(step, x.requires_grad_(), x, x, torch.ones(2, LENGTH, dtype=torch.bool).to(device))
    except RuntimeError:
        return False
    return True


def capture_variant(step: Step, scratch: Path, device: str) -> bool:
    """False if the device cannot run it even without a capture."""
    if not has_kernel(step, device):
        return False
    train(step.plainest(), scratch / "plain", device)
    steps = {scratch / "correct": step, scratch / "faulty": replace(step, factor=FAULT)}
    if not step.sharded:
        for folder, each in steps.items():
            train(each, folder, device)
        return True
    try:
        torch.multiprocessing.spawn(run_rank, (steps, scratch, device), RANKS)  # type: ignore[attr-defined, no-untyped-call]
    except Exception:
        shares_gpu = device == "cuda" and torch.cuda.device_count() < RANKS
        if (scratch / "connected").exists() or not shares_gpu:
            raise
        return False
    return True


def check_variant(name: str, scratch: Path, records: Path) -> bool:
    is_right = True
    for side, want in (("correct", ("identical", "rounding")), ("faulty", ("defect",))):
        report = shardiff.check(scratch / "plain", scratch / side)
        (records / f"capture-{name}-{side}.json").write_text(json.dumps(report))
        verdict, place = report["verdict"], report["first_faulty"]
        lost = report["step"]["lost_twins"]
        print(f"{name}, {side}: {verdict}{f' in {place}' * bool(place)}, lost twins: {lost}")
        is_right &= verdict in want and place in (None, "blocks.1") and not lost
    return is_right


def main(binary: str, records: str, device: str = "cuda", pattern: str = "*") -> int:
    os.environ["SHARDIFF"] = os.path.abspath(binary)
    outcomes = []
    for name in (name for name in VARIANTS if fnmatch(name, pattern)):
        with tempfile.TemporaryDirectory() as scratch:
            try:
                if capture_variant(VARIANTS[name], Path(scratch), device):
                    outcomes.append(check_variant(name, Path(scratch), Path(records)))
                else:
                    print(f"{name}: not available on {device}")
            except Exception:
                print(f"{name}: FAILED\n{traceback.format_exc()}")
                outcomes.append(False)
    return 0 if outcomes and all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
