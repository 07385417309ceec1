"""The tolerances that a correct step is given must pass other data, and not be far too wide."""

import tempfile
import unittest
from pathlib import Path

import shardiff
import torch
import torch.nn.functional as F
from torch import nn


class Block(nn.Module):
    """With several parts, it adds rounded partial sums as tensor parallelism does."""

    def __init__(self, parts):
        super().__init__()
        self.parts, self.norm = parts, nn.RMSNorm(32)
        self.up, self.down = nn.Linear(32, 96), nn.Parameter(torch.randn(96, 32) / 10)

    def forward(self, x):
        hidden = F.silu(self.up(self.norm(x))).chunk(self.parts, -1)
        return x + sum(h @ w for h, w in zip(hidden, self.down.chunk(self.parts), strict=True))


def build(parts, dtype):
    torch.manual_seed(0)
    blocks = (Block(parts) for _ in range(3))
    return nn.Sequential(nn.Embedding(50, 32), *blocks, nn.Linear(32, 50)).to(dtype)


def step(model, seed):
    ids = torch.randint(50, (4, 16), generator=torch.Generator().manual_seed(seed))
    model.zero_grad()
    logits = model(ids)
    loss = F.cross_entropy(logits.float().flatten(0, 1), ids.flip(1).flatten())
    loss.backward()
    return {"loss": [loss], "outputs": [logits], "gradients": [p.grad for p in model.parameters()]}


def account_of(models, trains=True):
    with tempfile.TemporaryDirectory() as folder:
        sides = [Path(folder) / name for name in ("full", "sharded")]
        for model, side in zip(models, sides, strict=True):
            with shardiff.capture(model, side):
                step(model, 0) if trains else model(torch.arange(50)[None])
        return shardiff.check(*sides)["step"]["rounding"]


class Tolerances(unittest.TestCase):
    def test_they_hold_on_fifty_other_batches(self):
        for dtype in (torch.float32, torch.bfloat16):
            models = [build(parts, dtype) for parts in (1, 4)]
            tolerances = account_of(models)["tolerances"]
            worst = dict.fromkeys(("loss", "outputs", "gradients"), 0)
            for seed in range(1, 51):
                expected, actual = (step(model, seed) for model in models)
                for kind in worst:
                    for a, b in zip(actual[kind], expected[kind], strict=True):
                        gap = (a.double() - b.double()).norm() / b.double().norm()
                        worst[kind] = max(worst[kind], gap.item())
            for kind, gap in worst.items():
                with self.subTest(dtype=dtype, kind=kind):
                    self.assertLess(gap, tolerances[kind])
                    self.assertGreater(gap, tolerances[kind] / 10)

    def test_many_rounded_partial_sums_are_the_less_accurate(self):
        account = account_of([build(parts, torch.bfloat16) for parts in (1, 96)], trains=False)
        self.assertEqual(account["more_accurate"], "unsharded")
        self.assertEqual(account["first_different"], "1/output")
        self.assertEqual(
            (account["sources"][0]["module"], account["sources"][0]["pass"]), ("*", "forward")
        )


if __name__ == "__main__":
    unittest.main()
