"""Seeded captures whose tensors are empty, scalar or of one element, on one side or on both."""

import os
import random

import pytest
import shardiff
import torch
import torch.distributed as dist
from support import PASSES, call, on_ranks, report
from torch import nn

ROUNDS = int(os.environ.get("SHARDIFF_SMALL_TENSOR_ROUNDS", "36"))
FAULTS = ["other_expert", "factor", "shift", "no_tokens", "detached"]


class Mixture(nn.Module):
    """Each row goes to one expert, by its number, so most experts get one row or none."""

    def __init__(self, dice):
        super().__init__()
        self.width, hidden = dice.choice([1, 2, 5]), dice.choice([0, 1, 1, 3])
        norm = dice.choice([nn.Identity, nn.LayerNorm, nn.RMSNorm])
        self.experts = nn.ModuleList(
            nn.Sequential(
                nn.Linear(self.width, hidden),
                norm(hidden),
                nn.Tanh(),
                nn.Linear(hidden, self.width),
            )
            for _ in range(dice.choice([1, 3]))
        )
        self.gain, self.nothing = nn.Parameter(torch.tensor(0.7)), nn.Parameter(torch.ones(0, 3))
        self.register_buffer("count", torch.tensor(0))
        self.register_buffer("no_values", torch.ones(0))
        self.end, self.attends = nn.Tanh(), dice.random() < 0.3
        self.shape = dice.choice(["rows", "scalar", "one", "none"])

    def forward(self, x, numbers, fault):
        out, chosen = x * self.gain, (numbers + (fault == "other_expert")) % len(self.experts)
        for number, expert in enumerate(self.experts):
            (rows,) = torch.where((chosen == number) & (fault != "no_tokens"))
            y = expert(x[rows])
            out = out.index_add(0, rows, y.detach() if fault == "detached" else y)
        if self.attends:
            heads = out[:, None, None]
            out = nn.functional.scaled_dot_product_attention(heads, heads, heads)[:, 0, 0]
        out = self.end(out * (1.5 if fault == "factor" else 1) + 0.3 * (fault == "shift"))
        out = out + self.nothing.sum()
        shaped = {"rows": out, "scalar": out.sum(), "one": out.sum()[None], "none": out[:0]}
        return shaped[self.shape], out


def step(seed, folder, fault=None, rank=None):
    """Returns the parameters' gradients, by which the test knows if a fault had any effect."""
    dice = random.Random(seed)
    torch.manual_seed(seed)
    dtype, tokens = dice.choice([torch.float32, torch.bfloat16]), dice.choice([0, 1, 1, 2, 3, 4])
    model = Mixture(dice).to(dtype)
    x, numbers = torch.randn(tokens, model.width).to(dtype), torch.arange(tokens)
    if rank is not None:
        x, numbers = (t.tensor_split(2)[rank] for t in (x, numbers))
    options = {"shadow": dice.random() < 0.7, "compact": dice.random() < 0.3}
    trains, optimizer = dice.random() < 0.85, torch.optim.SGD(model.parameters(), 0.1)
    with shardiff.capture(model, folder, **options):
        _, out = model(x, numbers, fault)
        if trains:
            out.float().square().sum().backward()
            for parameter in model.parameters() if rank is not None else ():
                if parameter.grad is not None:
                    dist.all_reduce(parameter.grad)
            optimizer.step()
    gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters()]
    return torch.cat([t.flatten() for t in (gradients if trains else [out])]).detach().float()


def verdict(*folders):
    """Every format is printed too, since each has arithmetic of its own."""
    for form in ("text", "html"):
        done = call("check", *folders, "--format", form)
        assert done.returncode in (0, 1, 4), (done.returncode, done.stderr)
    return report("check", *folders)["verdict"]


@pytest.mark.filterwarnings("ignore:Initializing zero-element tensors")
@pytest.mark.parametrize("seed", range(ROUNDS))
def test_check_ends_with_a_true_verdict(seed):
    fault = FAULTS[seed % len(FAULTS)]
    right, wrong = step(seed, "full"), step(seed, "faulty", fault)
    on_ranks(lambda rank: (step(seed, "ranks", None, rank), step(seed, "both", fault, rank)))

    for folders in (["full"], ["ranks"], ["full", "ranks"], ["ranks", "full"]):
        assert verdict(*folders) in (*PASSES, "inconclusive"), folders
    is_large = (right - wrong).norm() > 0.4 * right.norm() > 0
    for folders in (["full", "faulty"], ["faulty", "full"], ["full", "both"]):
        assert verdict(*folders) not in (PASSES if is_large else ()), folders


def test_a_batch_that_is_drawn_whole_and_sliced_does_not_excuse_a_fault():
    def run(folder, fault, rank=None):
        torch.manual_seed(0)
        model, numbers = Mixture(random.Random(5)), torch.arange(2)
        with shardiff.capture(model, folder):
            x = torch.randn(2, model.width)
            own = slice(None) if rank is None else slice(rank, rank + 1)
            model(x[own], numbers[own], fault)[1].square().sum().backward()
            for parameter in model.parameters() if rank is not None else ():
                dist.all_reduce(parameter.grad)

    run("full", None)
    on_ranks(lambda rank: run("faulty", "factor", rank))
    assert verdict("full", "faulty") == "defect"
