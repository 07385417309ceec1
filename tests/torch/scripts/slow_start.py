"""An adapter that begins as zero, a warm-up from zero, and a head that is seldom stepped."""

import os
import sys

import torch
import torch.distributed as dist
from tiny import batch, make_net
from torch import nn


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = make_net().requires_grad_(False)
        self.a, self.b = nn.Linear(12, 2, bias=False), nn.Linear(2, 5, bias=False)
        self.head = nn.Linear(5, 5)
        nn.init.zeros_(self.b.weight)

    def forward(self, x):
        return self.head(self.base(x) + self.b(self.a(x)))


rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if world > 1:
    dist.init_process_group("gloo")
model = Adapted()
adapter = torch.optim.AdamW([model.a.weight, model.b.weight], 0.01)
head = torch.optim.SGD(model.head.parameters(), 0.01)
warm_up = torch.optim.lr_scheduler.LambdaLR(adapter, lambda step: step / 10)
reduced = [p for p in model.parameters() if p.requires_grad]["--a-not-reduced" in sys.argv :]
for step in range(50):
    x, target = (each.chunk(world)[rank] for each in batch(step))
    model.zero_grad()
    (model(x) - target).square().sum().backward()
    for parameter in reduced if world > 1 else ():
        dist.all_reduce(parameter.grad)
    adapter.step()
    warm_up.step()
    if step % 4 == 3:
        head.step()
