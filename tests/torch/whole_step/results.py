"""Faults that leave the gradients of the model's parameters right."""

import copy

import torch
import torch.distributed as dist
import torch.nn.functional as F
from ranks import CORRECT, SumBackward, SumForward, defect, inconclusive, job, mlp, sum_gradients
from torch import nn
from torch.distributed.fsdp import fully_shard


class Split(nn.Module):
    """A linear layer that is cut along `dim`, with the reduction that this needs."""

    def __init__(self, run, dim, reduces):
        super().__init__()
        self.weight = nn.Parameter(run.share(run.randn(12, 12) / 4, dim).clone())
        self.dim, self.reduces = dim, reduces and run.sharded

    def forward(self, x):
        if self.dim == 0:
            return F.linear(SumBackward.apply(x, None) if self.reduces else x, self.weight)
        y = F.linear(x, self.weight)
        return SumForward.apply(y, None) if self.reduces else y


@job(
    2,
    ok=CORRECT,
    ok_reduced_by_the_caller=CORRECT,
    output=defect("2", "missing-reduction"),
    input_gradient=defect("0", "missing-reduction"),
)
def boundary(run):
    """The gradient that comes in is given, so it does not depend on the output."""
    by_caller = run.has("ok_reduced_by_the_caller")
    first = Split(run, 0, not run.has("input_gradient") and not by_caller)
    model = nn.Sequential(first, nn.Tanh(), Split(run, 1, not run.has("output") and not by_caller))
    x, gradient = run.randn(6, 12).requires_grad_(), run.randn(6, 12)
    with run.capture(model):
        y = model(SumBackward.apply(x, None) if by_caller else x)
        (SumForward.apply(y, None) if by_caller else y).backward(gradient)


class Scored(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.run, self.body = run, mlp(run)

    def forward(self, x):
        y = self.body(x).float()
        size = y.detach().abs().mean()
        if self.run.sharded:
            dist.all_reduce(size)
        return {"y": y, "size": size / (1 if self.run.has("metric_summed") else self.run.world)}


@job(2, ok=CORRECT, loss_shifted=defect("loss"), metric_summed=defect("model"))
def losses(run):
    model, x = Scored(run), run.randn(8, 8)
    with run.capture(model):
        y = model(run.share(x))["y"]
        largest = y.detach().amax(1, keepdim=True)
        # The largest logit has no gradient, so nothing else shows that it was not added back.
        rows = (y - largest).exp().sum(1).log() + largest[:, 0] * (not run.has("loss_shifted"))
        rows.sum().backward()
        sum_gradients(run, model.parameters())


@job(
    2,
    ok=CORRECT,
    temperature_unreduced=defect("*", "missing-reduction", alone=True),
    second_rate=defect("optimizer", "wrong-update"),
    second_idle=inconclusive("did not step"),
)
def two_optimizers(run):
    model, x = mlp(run), run.randn(8, 8)
    temperature = nn.Parameter(torch.tensor(0.7))
    first = torch.optim.SGD([*model[0].parameters(), temperature], 0.1)
    second = torch.optim.SGD(model[2].parameters(), 0.1 + 0.01 * run.has("second_rate"))
    with run.capture(model):
        (model(run.share(x)).float() * temperature).tanh().square().sum().backward()
        sum_gradients(run, [temperature, *model.parameters()][run.has("temperature_unreduced") :])
        first.step()
        if run.case != "second_idle":
            second.step()


class Counting(nn.Module):
    """Keeps a running mean that nothing in the step reads, and a table for the local batch."""

    def __init__(self, run):
        super().__init__()
        self.run = run
        self.register_buffer("mean", torch.zeros(8))
        self.register_buffer("ones", torch.ones(8 // run.world, 1, dtype=run.dtype))

    def forward(self, x):
        total = x.detach().float().sum(0)
        if self.run.sharded and not self.run.has("buffer_unreduced"):
            dist.all_reduce(total)
        self.mean.lerp_(total / 8, 0.1)
        return x * self.ones


@job(
    2,
    ok=CORRECT,
    buffer_unreduced=defect("1"),
    average_twice=defect("state"),
    average_before_the_step=defect("state"),
    centre_unreduced=defect("state"),
)
def kept_state(run):
    model, x = nn.Sequential(mlp(run), Counting(run)), run.randn(8, 8)
    average, centre = copy.deepcopy(model[0]).requires_grad_(False), torch.randn(8)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def update_average():
        for own, parameter in zip(average.parameters(), model.parameters(), strict=True):
            own.lerp_(parameter.detach(), 0.01)

    with run.capture(model):
        y = model(run.share(x)).float()
        (y - centre).square().sum().backward()
        sum_gradients(run, model.parameters())
        if run.has("average_before_the_step"):
            update_average()
        optimizer.step()
        for _ in range(1 + run.has("average_twice") - run.has("average_before_the_step")):
            update_average()
        total = y.detach().sum(0)
        if run.sharded and not run.has("centre_unreduced"):
            dist.all_reduce(total)
        centre.mul_(0.9).add_(total / 80)


@job(2, ok=CORRECT, ok_in_the_optimizers_hook=CORRECT, doubled=defect("*", "wrong-scale"))
def clipped(run):
    """Clipping takes a factor on all gradients out again."""
    model, x = mlp(run), run.randn(8, 8)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def reduce_and_clip(*_):
        sum_gradients(run, model.parameters())
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)

    with run.capture(model):
        (model(run.share(x)).float().square().sum() * (1 + run.has("doubled"))).backward()
        if run.has("ok_in_the_optimizers_hook"):
            optimizer.register_step_pre_hook(reduce_and_clip)
        else:
            reduce_and_clip()
        optimizer.step()


UNDER = "under the limit"


@job(
    2,
    ok=CORRECT,
    ok_limit_for_all_copies=CORRECT,
    ok_own_norm_is_logged=CORRECT,
    ok_in_python=CORRECT | {"note": "each rank only that of its own"},
    ok_largest=CORRECT,
    own_largest=defect("clip", "missing-reduction", says=UNDER, line="factor = "),
    own_norm=defect("clip", "missing-reduction", says=UNDER, line="squares = sum("),
    copies_counted=defect("clip", "double-count", says=UNDER, line="all_reduce(squares)"),
)
def idle_clip(run):
    """The norm is far under the limit, so every gradient is multiplied by 1."""
    model, x, limit = mlp(run), run.randn(8, 8), 1e4
    has_copies = run.sharded and "copies" in run.case
    if run.sharded and not has_copies:
        fully_shard(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with run.capture(model):
        model(run.share(x)).float().square().mean().backward()
        gradients = [getattr(p.grad, "_local_tensor", p.grad) for p in model.parameters()]
        for gradient in gradients if has_copies else ():
            dist.all_reduce(gradient.div_(2))
        squares = sum(gradient.float().square().sum() for gradient in gradients)
        if "largest" in run.case:
            squares = torch.stack([each.float().abs().max() for each in gradients]).max().square()
        if run.has("ok_own_norm_is_logged"):
            squares.sqrt().item()
        if run.has("ok_largest"):
            dist.all_reduce(squares, dist.ReduceOp.MAX)
        elif run.sharded and run.case not in ("own_norm", "own_largest", "ok_in_python"):
            dist.all_reduce(squares)
        if run.has("ok_limit_for_all_copies"):
            limit *= 2**0.5
        factor = (limit / (squares.sqrt() + 1e-6)).clamp(max=1)
        for gradient in gradients if run.case != "ok_in_python" else ():
            gradient.mul_(factor)
        optimizer.step()


class Gain(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.run, self.weight = run, nn.Parameter(run.share(torch.ones(8)).clone())

    def forward(self, x):
        run = self.run
        first = 4 * (1 - run.rank if run.has("exchanged") else run.rank)
        whole = F.pad(self.weight, (first, 8 - len(self.weight) - first))
        return x * (SumForward.apply(whole, None) if run.sharded else whole)


@job(2, ok=CORRECT, exchanged=inconclusive("out of order"))
def constant_shards(run):
    model, x = nn.Sequential(mlp(run), Gain(run)), run.randn(8, 8)
    with run.capture(model):
        model(x).float().square().sum().backward()
