"""Captures one step on the CPU and one on the device, and says what the verdict must be."""

import json
from pathlib import Path

import pytest
import shardiff
import torch
from safetensors import safe_open
from standin import DEVICE, probes
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

FP16, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32
REFERENCE, TESTED = "reference", "tested"


class Around(nn.Module):
    """A model for an operator: `function` gets weights of the given shapes.

    Each has passed through a tanh, so that its twin is not the same as its real values.
    """

    def __init__(self, function, *shapes):
        super().__init__()
        self.function = function
        self.weights = nn.ParameterList(torch.randn(shape) for shape in shapes)

    def forward(self):
        return self.function(*(weight.tanh() for weight in self.weights))


def loss_of(outputs):
    """With one target for all features, a normalised output would have no gradient."""
    floats = [t for t in tree_leaves(outputs) if torch.is_tensor(t) and t.is_floating_point()]
    targets = (torch.arange(t.shape[-1], device=t.device) % 3 for t in floats)
    return sum((t.float() - goal).square().mean() for t, goal in zip(floats, targets, strict=True))


def backward_pass(model, *inputs):
    loss_of(model(*inputs)).backward()


def forward_only(model, *inputs):
    with torch.no_grad():
        model(*inputs)


def prepared(make, inputs, device, dtype):
    torch.manual_seed(0)
    model = make().to(device, dtype)

    def moved(tensor):
        return tensor.to(device, dtype if tensor.is_floating_point() else None)

    return model, tree_map_only(torch.Tensor, moved, inputs)


def capture(folder, device, make, *inputs, dtype=BF16, step=backward_pass):
    """Returns how often each of the device's kernels ran."""
    model, inputs = prepared(make, inputs, device, dtype)
    with probes.counting(probes.CALLS) as calls, shardiff.capture(model, folder):
        step(model, *inputs)
    return calls


def on_cpu(make, *inputs, **options):
    capture(REFERENCE, "cpu", make, *inputs, **options)


def on_device(make, *inputs, reaches=(), **options):
    """`reaches` names the kernels that the test is about."""
    calls = capture(TESTED, DEVICE, make, *inputs, **options)
    missed = [name for name in reaches if not calls[name if "::" in name else f"aten::{name}"]]
    assert not missed, f"the step never called {missed}"


def events(kind):
    """Those of the tested side."""
    found = []
    for path in Path(TESTED).glob("rank*.safetensors"):
        with safe_open(path, "pt") as file:
            found += json.loads(file.metadata()["shardiff"])["step"]["events"]
    return [event for event in found if event["kind"] == kind]


def checked(*verdicts):
    report = shardiff.check(REFERENCE, TESTED)
    if report["verdict"] not in verdicts:
        text = shardiff.binary.run_check(REFERENCE, TESTED)[1]
        raise AssertionError(f"{report['verdict']}, and not {' or '.join(verdicts)}:\n{text}")
    return report


def assert_correct(is_random=False):
    report = checked("identical", "rounding")
    lost, sensitivity = report["step"]["lost_twins"], report["coverage"]["sensitivity"]
    assert not lost, f"twins were lost: {lost}"
    has_forms = any("come from wide forms" in note for note in report["notes"])
    # A tiny recurrent layer has too few results in bf16 to show a factor of 0.1%.
    of_forms = 2**-7 if any("rnn" in note for note in report["notes"]) else 1e-3
    assert sensitivity <= (of_forms if has_forms else 1e-7)
    drawn = events("random")
    assert bool(drawn) == is_random, f"random numbers were drawn by {drawn}"


def assert_same_on_both(make, *inputs, reaches=(), is_random=False, **options):
    on_cpu(make, *inputs, **options)
    on_device(make, *inputs, reaches=reaches, **options)
    assert_correct(is_random)


def assert_same_function(plain, special, *shapes, reaches=(), is_random=False, **options):
    """`plain` runs on the CPU and `special` on the device."""
    on_cpu(lambda: Around(plain, *shapes), **options)
    on_device(lambda: Around(special, *shapes), reaches=reaches, **options)
    assert_correct(is_random)


def assert_defect(place=None, cause=None):
    report = checked("defect")
    assert place is None or report["first_faulty"].startswith(place)
    assert cause is None or cause in [found["name"] for found in report["causes"]]
    assert not report["step"]["lost_twins"]


def cases(**named):
    """For parametrize: the keywords become the ids."""
    return [pytest.param(value, id=name) for name, value in named.items()]
