"""Each rank draws its shards of an MLP. Master weights and an average are copied from them."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from setting import CASE, RANK, WORLD, has
from torch import nn
from torch.utils.checkpoint import checkpoint

sys.path.append(str(Path(__file__).parents[2]))
from ranks import SumBackward, SumForward


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        draws = torch.Generator().manual_seed(7 + RANK * (not has("same_shards")))
        fan_in = 96 // WORLD if has("own_fan_in") else 96
        self.up = nn.Parameter(torch.randn(96 // WORLD, 16, generator=draws) / 4)
        self.down = nn.Parameter(torch.randn(16, 96 // WORLD, generator=draws) / fan_in**0.5)

    def forward(self, x):
        inner = F.gelu(F.linear(SumBackward.apply(x, None) if WORLD > 1 else x, self.up))
        y = F.linear(inner, self.down)
        rate = 0.2 if has("other_dropout") else 0.1
        return x + F.dropout(SumForward.apply(y, None) if WORLD > 1 else y, rate)


model = nn.Sequential(nn.Linear(16, 16), Block())
if CASE == "not_loaded" and WORLD == 1:
    model[0].weight.data = torch.tensor(
        [[(i * j % 7 - 3) / 14 for i in range(16)] for j in range(16)]
    )
for parameter in model[0].parameters() if WORLD > 1 and not has("not_broadcast") else ():
    dist.broadcast(parameter.data, 0)
masters = [parameter.detach().clone() for parameter in model.parameters()]
averages = [parameter.detach().clone() for parameter in model.parameters()]
optimizer = torch.optim.SGD(masters, 0.1)
torch.manual_seed(RANK * has("masks_by_rank"))
for step in range(20):
    x = torch.arange(step, step + 96.0).view(6, 16).cos()
    keeps_masks = not has("masks_not_kept")
    y = checkpoint(model[1], model[0](x), use_reentrant=True, preserve_rng_state=keeps_masks)
    y.square().mean().backward()
    for master, parameter in zip(masters, model.parameters(), strict=True):
        master.grad, parameter.grad = parameter.grad, None
    optimizer.step()
    for master, average, parameter in zip(masters, averages, model.parameters(), strict=True):
        average.lerp_(parameter.data.copy_(master), 0.1)
