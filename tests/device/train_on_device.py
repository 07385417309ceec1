"""Runs examples/train.py on the stand-in device. With --fixed, its missing reduction is added."""

import importlib.util
import os
import sys
from pathlib import Path

import torch.distributed as dist
from forks import join_ranks
from standin import DEVICE, NAME
from torch.distributed.device_mesh import init_device_mesh

spec = importlib.util.spec_from_file_location(
    "train", Path(__file__).parents[2] / "examples/train.py"
)
train = importlib.util.module_from_spec(spec)
spec.loader.exec_module(train)


class Transformer(train.Transformer):
    def __init__(self):
        super().__init__()
        self.to(DEVICE)
        for block in self.layers if "--fixed" in sys.argv else ():
            block.attention.q_norm.weight.register_post_accumulate_grad_hook(add_up)

    def forward(self, tokens):
        return super().forward(tokens.to(DEVICE))


def add_up(weight):
    dist.all_reduce(weight.grad)


class Distributed:
    """The example's torch.distributed, with the device's backend and no port to find."""

    def init_process_group(self, backend):
        join_ranks(int(os.environ["RANK"]))

    def broadcast(self, state, source):
        on_device = state.to(DEVICE)
        dist.broadcast(on_device, source)
        state.copy_(on_device)

    def __getattr__(self, name):
        return getattr(dist, name)


train.Transformer, train.dist = Transformer, Distributed()
train.init_device_mesh = lambda _, *args, **options: init_device_mesh(NAME, *args, **options)
train.main()
