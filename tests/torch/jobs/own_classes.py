"""Tensor parallelism in classes whose names say nothing of what they are."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from ranks import CORRECT, SumBackward, SumForward, defect, job
from torch import nn


class Widen(nn.Module):
    def __init__(self, run):
        super().__init__()
        weight = torch.randn(48, 16) / 4
        halves = [weight] if run.has("fused_weight_cut_whole") else weight.chunk(2)
        self.run, self.weight = run, nn.Parameter(torch.cat([run.share(h) for h in halves]))

    def forward(self, x):
        x = SumBackward.apply(x, dist.group.WORLD) if self.run.sharded else x
        return F.linear(x, self.weight)


class Narrow(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.run, self.weight = run, nn.Parameter(run.share(torch.randn(16, 24) / 4, 1).clone())
        self.offset = nn.Parameter(torch.randn(16) * (0 if "zero_bias" in run.case else 0.1))

    def forward(self, x):
        if not self.run.sharded:
            return F.linear(x, self.weight, self.offset)
        if "bias_on_every_rank" in self.run.case:
            return SumForward.apply(F.linear(x, self.weight, self.offset), dist.group.WORLD)
        return SumForward.apply(F.linear(x, self.weight), dist.group.WORLD) + self.offset


class Gated(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.up, self.down = Widen(run), Narrow(run)

    def forward(self, x):
        gate, up = self.up(x).chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


@job(
    3,
    ok=CORRECT,
    bias_on_every_rank=defect("0.down", "bias-per-rank", says="each of the 3 ranks"),
    zero_bias_on_every_rank=defect("0.down", "bias-per-rank", says="each of the 3 ranks"),
    first_step_of_zero_bias_on_every_rank=defect(
        "0.down", "bias-per-rank", says="each of the 3 ranks"
    ),
    fused_weight_cut_whole=defect("0", unnamed=True),
)
def own_classes(run):
    model = nn.Sequential(Gated(run), nn.Linear(16, 5)).to(run.dtype)
    x, y = run.randn(9, 16), torch.randint(5, (9,))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with run.capture(model):
        for _ in range(1 if "first_step" in run.case else 2):
            optimizer.zero_grad()
            F.cross_entropy(model(x).float(), y).backward()
            optimizer.step()
