"""Kernels that get around the dispatcher, or that are wrong only in their own dtype."""

import ctypes
import threading

import shardiff
import torch
import torch.nn.functional as F
from ranks import CORRECT, defect, inconclusive, job
from torch import nn
from torch.utils.checkpoint import checkpoint


def write_raw(target, values):
    values = values.to(target.dtype).contiguous()
    ctypes.memmove(target.data_ptr(), values.data_ptr(), target.nbytes)
    return target


def raw_tanh(name, factor=1, rows=slice(None)):
    """A custom operator whose result is `factor` times too large in some rows."""

    @torch.library.custom_op(f"kernels::{name}", mutates_args=())
    def operator(x: torch.Tensor) -> torch.Tensor:
        y = x.tanh()
        y[rows] *= factor
        return write_raw(torch.empty_like(x), y)

    operator.register_autograd(
        lambda context, gradient: gradient * (1 - context.saved_tensors[0].tanh().square()),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    return operator


def with_wide_form(operator):
    shardiff.wide_form(operator)(torch.tanh)
    return operator


def through_numpy(x):
    y = x.tanh()
    return y + (torch.from_numpy(y.detach().float().numpy().copy()).to(y) - y.detach())


def in_thread(x):
    results = []
    thread = threading.Thread(target=lambda: results.append(x.tanh()))
    thread.start()
    thread.join()
    return results[0]


def flipped_twice(x):
    y = x.tanh().flip(0) * 1
    return write_raw(y, y.detach().flip(0)).detach() + (x.tanh() - x.tanh().detach())


ACTIVATIONS = {
    "ok_raw": raw_tanh("plain"),
    "ok_registered": with_wide_form(raw_tanh("registered")),
    "ok_numpy": through_numpy,
    "ok_thread": in_thread,
    "ok_raw_permutation": flipped_twice,
    "ok_reentrant": lambda x: checkpoint(torch.tanh, x, use_reentrant=True),
    "raw_and_scaled": raw_tanh("scaled", 1.5),
    "registered_and_scaled": with_wide_form(raw_tanh("narrow_factor", 1.001)),
    "registered_with_a_zero_row": with_wide_form(raw_tanh("narrow_row", 0, 5)),
    "rounded": lambda x: x.bfloat16().tanh().float(),
    "overflows": lambda x: (
        (x.half() * 1e6).float().div(1e6).tanh() + x * 1e-9 * (x.half() * 1e6).float() * 0
    ),
}
LOST = {"verdicts": ["identical", "rounding"], "lost": True}
FP32 = {"dtype": "float32"}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.activation = nn.Linear(16, 40), nn.Linear(40, 16), torch.tanh

    def forward(self, x):
        return x + self.down(self.activation(self.up(x)))


@job(
    1,
    ok_raw=LOST,
    ok_registered=CORRECT,
    ok_numpy=LOST,
    ok_thread=CORRECT,
    ok_raw_permutation=LOST,
    ok_reentrant=CORRECT,
    compiled=inconclusive("ran eagerly", passes_with="--allow eager"),
    ok_literal_weight=CORRECT,
    ok_earlier_weight={"verdicts": ["identical", "rounding"]} | FP32,
    raw_and_scaled=defect("1"),
    registered_and_scaled=defect("1", "wrong-scale", **FP32),
    registered_with_a_zero_row=defect("1", dtype="bfloat16"),
    rounded={"verdicts": ["precision-loss"], "place": "1", "cause": "low-precision-operands"}
    | FP32,
    overflows={"verdicts": ["overflow"], "place": "1"} | FP32,
    rounded_weights={"verdicts": ["precision-loss"], "cause": "low-precision-operands"} | FP32,
    cleared=inconclusive("could not be read"),
)
def kernels(run):
    model, x = nn.Sequential(Block(), Block(), Block()).to(run.dtype), run.randn(24, 16)
    model[1].activation = ACTIVATIONS.get(run.case, torch.tanh) if run.sharded else torch.tanh
    model = model.bfloat16().float() if run.has("rounded_weights") else model
    model = torch.compile(model) if run.has("compiled") else model
    third = torch.tensor(1 / 3) if run.has("ok_earlier_weight") else 1 / 3
    with run.capture(model):
        third = torch.tensor(1 / 3) if run.has("ok_literal_weight") else third
        (F.mse_loss(model(x), x).float() * third).backward()
        if run.has("cleared"):
            model.zero_grad()
