"""An engine whose model is in a daemon: daemon.py alone, or daemon.py START_METHOD ENDING"""

import atexit
import multiprocessing
import sys
from pathlib import Path

import torch


def make_model():
    torch.manual_seed(0)
    return torch.nn.Linear(4, 4, bias=False)


@torch.no_grad()
def warm_up(model):
    model(torch.zeros(64, 4))


@torch.no_grad()
def serve(line):
    model = make_model()
    warm_up(model)
    while True:
        line.send(model(torch.tensor(line.recv())).tolist())


def main():
    request = [[1.0, 2.0, 3.0, 4.0]]
    if sys.argv[1] == "alone":
        return make_model()(torch.tensor(request))
    context = multiprocessing.get_context(sys.argv[1])
    own, theirs = context.Pipe()
    atexit.register(lambda: own)  # an engine keeps its line open until it has ended its worker
    worker = context.Process(target=serve, args=(theirs,), daemon=True)
    worker.start()
    own.send(request)
    answer = torch.tensor(own.recv())
    if sys.argv[2] == "terminated":
        worker.terminate()
    if sys.argv[2] == "beside-training":
        make_model()(answer).square().sum().backward()
    return Path("finished").touch()


if __name__ == "__main__":
    main()
