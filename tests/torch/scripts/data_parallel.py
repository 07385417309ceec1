"""A loop with what real scripts do around it: a trial pass, a teacher, a cast and clean-up."""

import argparse
import os

import torch
import torch.distributed as dist
from tiny import batch, make_net
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=50)
parser.add_argument("--sum-losses", action="store_true")
parser.add_argument("--fail-at", type=int)
flags = parser.parse_args()

rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if world > 1:
    dist.init_process_group("gloo")
os.chdir("/")
teacher, model = make_net(seed=1).requires_grad_(False), make_net()
with torch.no_grad():
    model(torch.ones(1, 12))
model.bfloat16()
if world > 1:
    model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
try:
    for step in range(flags.steps):
        x = batch(step)[0].chunk(world)[rank]
        target = teacher(x)
        loss = (model(x.bfloat16()).float() - target).square().mean()
        if step == flags.fail_at:
            raise ValueError("the script's own error")
        (loss * (world if flags.sum_losses else 1)).backward()
        optimizer.step()
        optimizer.zero_grad()
        print("finished step", step + 1)
    print("saving a checkpoint")
finally:
    print("cleaning up")
    if world > 1:
        dist.destroy_process_group()
