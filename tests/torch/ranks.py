"""What a job is, and how its ranks are started. The answers that jobs expect are model-labelled."""

import datetime
import multiprocessing
import os
import sys
import traceback
import warnings
from dataclasses import dataclass
from pathlib import Path

import shardiff.api
import torch
import torch.distributed as dist

os.environ.update(GLOO_SOCKET_IFNAME="lo", TORCH_CPP_LOG_LEVEL="ERROR")
torch.set_num_threads(1)
warnings.filterwarnings("ignore")

JOBS = {}
CORRECT = {"verdicts": ["identical", "rounding"], "sensitivity": 1e-6}


def defect(place, cause=None, **more):
    return {"verdicts": ["defect"], "place": place, "cause": cause} | more


def inconclusive(reason, **more):
    return {"verdicts": ["inconclusive"], "missing": reason} | more


@dataclass
class Job:
    function: object
    world: int
    cases: dict


def job(world, **cases):
    def register(function):
        JOBS[function.__name__] = Job(function, world, cases)
        return function

    return register


@dataclass
class Run:
    case: str
    dtype: torch.dtype
    side: str
    rank: int
    world: int
    folder: Path
    shadow = True

    @property
    def sharded(self):
        return self.side == "sharded"

    def has(self, case):
        return self.sharded and self.case == case

    def capture(self, model, **options):
        return shardiff.capture(model, self.folder / self.side, **{"shadow": self.shadow} | options)

    def share(self, tensor, dim=0):
        """This rank's part. The first ranks have one more, where it does not divide."""
        return tensor.tensor_split(self.world, dim)[self.rank]

    def randn(self, *shape):
        return torch.randn(*shape).to(self.dtype)


def rank_main(function, run):
    try:
        if run.world > 1:
            limit = datetime.timedelta(seconds=120)
            dist.init_process_group(
                "gloo", f"file://{run.folder}/store", limit, run.world, run.rank
            )
        torch.manual_seed(0)
        function(run)
        if run.world > 1:
            dist.barrier()
    except BaseException:
        print(
            f"{run.folder.name}, {run.side}, rank {run.rank}:",
            traceback.format_exc(),
            file=sys.stderr,
            flush=True,
        )
        os._exit(1)
    os._exit(0)


def start_ranks(function, runs):
    context = multiprocessing.get_context("fork")
    processes = [context.Process(target=rank_main, args=(function, run)) for run in runs]
    for process in processes:
        process.start()
    return processes


def finish(processes):
    for process in processes:
        process.join(240)
        process.kill()
    return all(process.exitcode == 0 for process in processes)


def start_lone_group(run):
    """Some frameworks need a process group even in one process."""
    os.environ.update(RANK=str(run.rank), LOCAL_RANK=str(run.rank), WORLD_SIZE=str(run.world))
    if run.world == 1:
        dist.init_process_group(
            "gloo", f"file://{run.folder}/{run.side}.store", world_size=1, rank=0
        )


def mlp(run):
    layers = torch.nn.Linear(8, 12), torch.nn.Tanh(), torch.nn.Linear(12, 8)
    return torch.nn.Sequential(*layers).to(run.dtype)


def sum_gradients(run, parameters):
    for parameter in parameters if run.world > 1 else ():
        dist.all_reduce(parameter.grad)


class SumForward(torch.autograd.Function):
    @staticmethod
    def forward(_, x, group=None):
        x = x.clone()
        dist.all_reduce(x, group=group)
        return x

    @staticmethod
    def backward(_, gradient):
        return gradient, None


class SumBackward(torch.autograd.Function):
    @staticmethod
    def forward(context, x, group=None):
        context.group = group
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        return SumForward.apply(gradient.contiguous(), context.group), None


def gather(run, x, extent, dim=0):
    """All ranks' shares, with the gradients of every rank summed on the way back."""
    shares = torch.arange(extent).tensor_split(run.world)
    whole = x.new_zeros(*x.shape[:dim], extent, *x.shape[dim + 1 :]).index_copy(
        dim, shares[run.rank], x
    )
    return SumBackward.apply(SumForward.apply(whole))
