"""Faults whose effect depends on timing, or that the twins would repair."""

import time

import torch
import torch.distributed as dist
from ranks import CORRECT, defect, job, mlp, sum_gradients
from torch import nn


def race(line, **more):
    return defect("*", "missing-wait", line=line, alone=True, **more)


@job(
    2,
    ok=CORRECT,
    ok_polled=CORRECT,
    ok_future=CORRECT,
    slept=race("gradient.copy_(buffer)", says="is read", passes_with="--allow missing-wait"),
    refilled=race("buffer.copy_(gradient)", says="is written"),
)
def staging(run):
    """The pause lets every collective end, so no value shows the fault."""
    model, x = mlp(run), run.randn(8, 8)
    with run.capture(model):
        model(run.share(x)).float().square().sum().backward()
        for gradient in [p.grad for p in model.parameters()] if run.sharded else ():
            buffer = gradient.clone()
            work = dist.all_reduce(buffer, async_op=True)
            if run.case in ("slept", "refilled"):
                time.sleep(0.3)
            elif run.case == "ok_polled":
                while not work.is_completed():
                    time.sleep(0.001)
            else:
                (work.get_future() if run.case == "ok_future" else work).wait()
            if run.case == "refilled":
                buffer.copy_(gradient)
            gradient.copy_(buffer)


@job(
    1,
    ok=CORRECT,
    read_early=race("y.square()", says="is read on one stream"),
    written_early=race("x.zero_()", says="is written on one stream"),
)
def streams(run):
    """A CPU's streams do nothing, so only the order of the calls shows these."""
    model, x, side = mlp(run), run.randn(8, 8), torch.cpu.Stream()
    with run.capture(model):
        side.wait_stream(torch.cpu.current_stream())
        with torch.cpu.stream(side):
            y = model(x * 2)
        if run.has("written_early"):
            x.zero_()
        if not run.has("read_early"):
            torch.cpu.current_stream().wait_stream(side)
        y.square().sum().backward()


ROUNDED = {"verdicts": ["precision-loss"], "cause": "low-precision-operands", "dtype": "float32"}


@job(2, ok=CORRECT, through_bf16=ROUNDED)
def indices(run):
    """Above 256, bf16 skips whole numbers. Their twins skip none."""
    model = nn.Sequential(nn.Embedding(600, 8), mlp(run)).to(run.dtype)
    tokens = run.share(torch.arange(301, 333, 2))
    with run.capture(model):
        carrier = torch.bfloat16 if run.has("through_bf16") else torch.float32
        model(tokens.to(carrier).long()).float().square().sum().backward()
        sum_gradients(run, model.parameters())
