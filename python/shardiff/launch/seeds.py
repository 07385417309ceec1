"""Seeds the generators that a script leaves unseeded, so that a run can be repeated.

Each rank gets its own seed. One seed for all would hide replicas that start from other weights.
"""

from __future__ import annotations

import multiprocessing
import os
import random
from functools import wraps
from importlib import import_module
from importlib.util import find_spec
from itertools import count
from typing import Any

import torch
import torch.distributed as dist

RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "LOCAL_RANK", "SLURM_PROCID")
FIRST_SEED = 2_718_281


def expected_rank() -> int:
    """Before there is a process group. torch.multiprocessing.spawn numbers its ranks from 1."""
    kind, _, number = multiprocessing.current_process().name.rpartition("-")
    if kind == "SpawnProcess" and number.isdecimal():
        return int(number) - 1
    given = (os.environ.get(name, "") for name in RANK_VARIABLES)
    return next((int(rank) for rank in given if rank.isdecimal()), 0)


def seed_numpy(seed: int, first_state: bytes | None) -> None:
    numpy = import_module("numpy.random")
    if first_state in (None, numpy.get_state()[1].tobytes()):
        numpy.seed(seed)
    original, numbers = numpy.default_rng, count()

    @wraps(original)
    def default_rng(given: Any = None, **named: Any) -> Any:
        given = named.get("seed", given)
        return original([seed, next(numbers)] if given is None else given)

    vars(numpy)["default_rng"] = default_rng


def seed_generators(first_states: dict[str, Any]) -> None:
    """Call before the script uses torch. `first_states` are the other generators', unseeded."""
    seed, process = FIRST_SEED + expected_rank(), os.getpid()
    torch.manual_seed(seed)
    if first_states.get("random") in (None, random.getstate()):
        random.seed(seed)
    if find_spec("numpy") is not None:
        seed_numpy(seed, first_states.get("numpy"))
    original = dist.init_process_group

    @wraps(original)
    def init_process_group(*args: Any, **kwargs: Any) -> None:
        """A script may take its rank from a flag. Forked ranks really have one state."""
        original(*args, **kwargs)
        own = FIRST_SEED + dist.get_rank()
        if own != seed == torch.initial_seed() and process == os.getpid():
            torch.manual_seed(own)

    dist.init_process_group = init_process_group
