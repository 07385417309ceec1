"""Two stages, which it spawns unless torchrun has. It calls only the model's parts."""

import argparse
import os
import sys
import tempfile
import time

import torch
import torch.distributed as dist
from tiny import batch, make_net


class SlowLog:
    """Holds up a message, so that another thread has time to end the process."""

    def write(self, text):
        time.sleep(0.5)
        return sys.__stderr__.write(text)

    def flush(self):
        sys.__stderr__.flush()


def train(rank, flags):
    model = make_net()
    if flags.stages > 1:
        setattr(model, ["second", "first"][rank], None)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(50):
        x, target = batch(step)
        if flags.stages == 1:
            (model.second(model.first(x)) - target).square().mean().backward()
        elif rank == 0:
            hidden, gradient = model.first(x), torch.empty(8, 24)
            if step == flags.fail_at:
                raise ValueError("the script's own error")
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


def run_stage(rank, flags, meeting_place):
    dist.init_process_group("gloo", meeting_place, rank=rank, world_size=flags.stages)
    if rank == 0 and flags.slow_log:
        sys.stderr = SlowLog()
    try:
        train(rank, flags)
    finally:
        if flags.barrier:
            dist.barrier()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("stages", type=int)
    parser.add_argument("--barrier", action="store_true")
    parser.add_argument("--slow-log", action="store_true")
    parser.add_argument("--fail-at", type=int)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if flags.stages == 1:
            train(0, flags)
        elif "RANK" in os.environ:
            run_stage(int(os.environ["RANK"]), flags, "env://")
        else:
            torch.multiprocessing.spawn(run_stage, (flags, f"file://{folder}/store"), flags.stages)
