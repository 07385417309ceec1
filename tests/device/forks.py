"""Runs functions in forked processes, which spares each the seconds that importing takes."""

import multiprocessing
import time
import traceback
from datetime import timedelta
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path

import torch.distributed as dist
from standin.nccl import BACKEND

RANKS = 2
RANK_SECONDS = 100


class Failed(AssertionError):
    """Its message is a child's traceback."""


def report_to(pipe, function):
    try:
        function()
        pipe.send(None)
    except BaseException:
        pipe.send(traceback.format_exc())


def run_forked(*functions, seconds=RANK_SECONDS, may_exit=False):
    """Runs them side by side. The caller must not have run a backward pass: autograd's threads do
    not survive a fork."""
    context, children = multiprocessing.get_context("fork"), {}
    for function in functions:
        ours, theirs = context.Pipe(duplex=False)
        children[ours] = context.Process(target=report_to, args=(theirs, function))
        children[ours].start()
        theirs.close()
    running, deadline = set(children), time.monotonic() + seconds
    try:
        while running:
            ready = wait(running, deadline - time.monotonic())
            if not ready:
                raise Failed(f"still running after {seconds} s")
            for pipe in ready:
                running.remove(pipe)
                raise_if_failed(pipe, children[pipe], may_exit)
    finally:
        for child in children.values():
            child.kill()
            child.join()


def raise_if_failed(pipe, child, may_exit):
    try:
        error = pipe.recv()
    except EOFError:
        child.join()
        has_ended_well = may_exit and child.exitcode == 0
        error = None if has_ended_well else f"the process ended with status {child.exitcode}"
    if error is not None:
        raise Failed(error)


def join_ranks(rank):
    store = f"file://{Path('store').resolve()}"
    dist.init_process_group(BACKEND, store, timedelta(seconds=RANK_SECONDS), RANKS, rank)


def as_rank(rank, function):
    join_ranks(rank)
    function()
    dist.barrier()


def on_ranks(function):
    run_forked(*(partial(as_rank, rank, function) for rank in range(RANKS)))
