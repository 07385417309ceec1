"""Starts its own ranks, as two stages. It calls the model's parts, and never the model."""

import sys
import tempfile

import torch
import torch.distributed as dist
from tiny import batch, make_net


def train(rank, world, meeting_place):
    if world > 1:
        dist.init_process_group("gloo", f"file://{meeting_place}", rank=rank, world_size=world)
    model = make_net()
    if world > 1:
        setattr(model, ["second", "first"][rank], None)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(50):
        x, target = batch(step)
        if world == 1:
            (model.second(model.first(x)) - target).square().mean().backward()
        elif rank == 0:
            hidden, gradient = model.first(x), torch.empty(8, 24)
            dist.send(hidden.detach(), 1)
            dist.recv(gradient, 1)
            hidden.backward(gradient)
        else:
            hidden = torch.empty(8, 24)
            dist.recv(hidden, 0)
            (model.second(hidden.requires_grad_()) - target).square().mean().backward()
            dist.send(hidden.grad, 0)
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    stages = int(sys.argv[1])
    with tempfile.TemporaryDirectory() as folder:
        if stages == 1:
            train(0, 1, None)
        else:
            torch.multiprocessing.spawn(train, (stages, f"{folder}/store"), stages)
