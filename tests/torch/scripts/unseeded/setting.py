"""What the scripts in this folder share. Each takes the name of a case, and none sets a seed."""

import os
import sys

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

CASE = sys.argv[1]
RANK = int(os.environ.get("RANK", os.environ.get("OMPI_COMM_WORLD_RANK", 0)))
WORLD = int(os.environ.get("WORLD_SIZE", os.environ.get("OMPI_COMM_WORLD_SIZE", 1)))
WORLD = 2 if CASE == "always_two_ranks" else WORLD
if WORLD > 1:
    dist.init_process_group("gloo", rank=RANK, world_size=WORLD)


def has(case):
    return WORLD > 1 and case == CASE


def replicated(model):
    return DistributedDataParallel(model) if WORLD > 1 else model
