"""How often a capture makes the host wait for the device. Each wait empties a GPU's queue."""

from functools import partial

import pytest
import torch
from comparing import FP32, TESTED, cases, forward_only, prepared
from shardiff import capture
from standin import DEVICE, probes
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

MIB = 1 << 20
WIDTH = 512


class Repeating(nn.Module):
    def __init__(self, operation, times):
        super().__init__()
        self.operation, self.times = operation, times
        self.gain = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        x = x * self.gain
        for _ in range(self.times):
            x = self.operation(x)
        return x.sum()


class OperatorCount(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += not func.is_view
        return func(*args, **(kwargs or {}))


def batch(size):
    return torch.ones(size // 4 // WIDTH, WIDTH)


def waits_and_operators(make, x, step):
    model, (x,) = prepared(make, [x], DEVICE, FP32)
    with OperatorCount() as operators:
        step(model, x)
    model.zero_grad()
    with probes.counting(probes.WAITS) as waits, capture(model, TESTED):
        step(model, x)
    return waits.total(), operators.count


def both_passes(model, x):
    model(x).backward()


def on_a_list(x):
    torch._foreach_mul_(list(x.chunk(4)), 0.75)
    return x


@pytest.mark.parametrize(
    ("operation", "step"),
    [
        pytest.param(lambda x: x * x, both_passes, id="two-operands"),
        pytest.param(lambda x: x.mul_(0.75), forward_only, id="in-place"),
        pytest.param(on_a_list, forward_only, id="foreach"),
        pytest.param(lambda x: x.flatten()[1:].clone(), forward_only, id="odd-sizes"),
        pytest.param(lambda x: x.where(x > 0, 0.5), forward_only, id="a-comparison"),
        pytest.param(torch.relu, both_passes, id="a-kink"),
    ],
)
def test_an_operator_waits_at_most_once(operation, step):
    """Two lengths of one model, so that what recording a module costs drops out."""
    measure = partial(waits_and_operators, x=batch(3 * MIB), step=step)
    measure(partial(Repeating, operation, 0), x=batch(MIB // 16))  # fills the caches
    short, long = (measure(partial(Repeating, operation, times)) for times in (1, 3))
    waits, operators = long[0] - short[0], long[1] - short[1]
    assert waits <= operators


@pytest.mark.parametrize(
    "make",
    cases(
        activations=partial(Repeating, torch.tanh, 1),
        layers=lambda: nn.Sequential(nn.Linear(WIDTH, 8), nn.Linear(8, WIDTH), Repeating(None, 0)),
    ),
)
def test_larger_tensors_cost_no_more_waits(make):
    measure = partial(waits_and_operators, make, step=both_passes)
    measure(batch(MIB // 16))  # fills the caches
    small, large = (measure(batch(size))[0] for size in (MIB // 16, 6 * MIB))
    assert large <= small
