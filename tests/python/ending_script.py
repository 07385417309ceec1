"""A training script with every kind of ending. Each leaves a file, named for it, in `ended`."""

import atexit
import multiprocessing
import os
import resource
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

WORDS = sys.argv[1:]
STOPS, POOLS = [], []


def end(kind):
    Path("ended").mkdir(exist_ok=True)
    Path("ended", kind).touch()


def end_on_sigterm(*_):
    end("handler")
    sys.exit(0)


def steps(model, rank):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    batches = torch.randn(50, 4, 6)
    for x in torch.utils.data.DataLoader(batches, None, num_workers=int("loader" in WORDS)):
        if "pipeline" in WORDS and rank == 1:
            dist.recv(x, 0)
        y = model(x)
        for name in {"SIGTERM", "SIGINT", "SIGALRM"}.intersection(WORDS):
            signal.raise_signal(signal.Signals[name])
        if "no_memory" in WORDS and rank == 1:
            torch.empty(1 << 46)
        if "no_memory" in WORDS:
            dist.all_reduce(torch.ones(1))
        if "pipeline" in WORDS and rank == 0:
            dist.send(y.detach(), 1)
            dist.recv(torch.empty(1), 1)
        y.square().mean().backward()
        if "pipeline" in WORDS and rank == 1:
            dist.send(torch.ones(1), 0)
        optimizer.step()
        if STOPS:
            break


def train(rank=0, world=1, results=None):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    signal.signal(signal.SIGTERM, end_on_sigterm)
    signal.signal(signal.SIGALRM, end_on_sigterm)
    if world > 1:
        dist.init_process_group("gloo", f"file://{Path.cwd()}/store", rank=rank, world_size=world)
    if "no_room" in WORDS and rank == world - 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))
    if "pool" in WORDS:
        POOLS.append(multiprocessing.get_context("fork").Pool(1))
    if "earlier_signal" in WORDS:
        signal.signal(signal.SIGUSR1, lambda number, _: STOPS.append(number))
        signal.raise_signal(signal.SIGUSR1)
    torch.manual_seed(0)
    try:
        steps(torch.nn.Linear(6, 6), rank)
    except (Exception, KeyboardInterrupt):
        end("except")
    finally:
        end("finally")
    if results is not None:
        results.put("weights")


if __name__ == "__main__":
    atexit.register(end, "atexit")
    while "late" in WORDS and not Path("go").exists():
        Path("waiting").touch()
        time.sleep(0.05)
    if "spawn" in WORDS:
        torch.multiprocessing.start_processes(train, (2,), 2, start_method="fork")
    elif "queue" in WORDS:
        queue = multiprocessing.Queue()
        for number in range(2):
            multiprocessing.Process(target=train, args=(number, 2, queue)).start()
        queue.get()
    else:
        train(int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)))
    end("last line")
