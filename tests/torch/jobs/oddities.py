"""Faults that hide in one element or one rank, and correct code that is easy to mistake."""

import math

import torch
import torch.distributed as dist
import torch.nn.functional as F
from ranks import CORRECT, SumForward, defect, inconclusive, job, sum_gradients
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B


class Adapter(nn.Module):
    """With a scalar, a matrix of zeros, a parameter that is never used, and odd buffers."""

    def __init__(self):
        super().__init__()
        self.base, self.down = nn.Linear(10, 10), nn.Linear(10, 2, bias=False)
        self.up, self.gain = nn.Parameter(torch.zeros(10, 2)), nn.Parameter(torch.ones(1))
        self.unused = nn.Parameter(torch.randn(4))
        self.register_buffer("kept", torch.arange(10) != 3)
        self.register_buffer("offsets", torch.randn(10))

    def forward(self, x):
        return (
            self.base(x) * self.gain + self.down(x) @ self.up.T + self.offsets
        ).tanh() * self.kept


def clip_in_python(run, parameters, most):
    gradients = [getattr(p.grad, "_local_tensor", p.grad) for p in parameters if p.grad is not None]
    squares = sum(gradient.float().square().sum() for gradient in gradients)
    if run.sharded and run.case != "local_norm":
        dist.all_reduce(squares)
    for gradient in gradients:
        gradient.mul_(min(1.0, most / math.sqrt(squares.item())))


@job(
    3,
    ok=CORRECT,
    local_norm=defect("clip", "missing-reduction"),
    one_ulp=defect("1.base", "inputs-differ"),
    other_buffer=defect("1", "replicas-disagree"),
    exchanged_elements=defect("1.base"),
    skipped_parameter=defect("optimizer", "wrong-update"),
    one_step_more=inconclusive("3"),
)
def uneven_fsdp(run):
    """No first dimension divides by 3, and some ranks' shards are empty."""
    model, x = nn.Sequential(Adapter(), Adapter()).to(run.dtype), run.randn(7, 10)
    if run.has("one_ulp"):
        weight = model[1].base.weight.data
        weight[9, 9] = weight[9, 9].nextafter(weight.new_ones(()))
    model[1].offsets[2] += run.has("other_buffer") and run.rank == 2
    for module in (*model, model) if run.sharded else ():
        fully_shard(module)
    stepped = list(model.parameters())[run.has("skipped_parameter") :]
    optimizer = torch.optim.SGD(stepped, 0.1, momentum=0.9)
    with run.capture(model):
        for _ in range(2 + run.has("one_step_more")):
            (model(run.share(x)).float().square().sum() * run.world).backward()
            if run.has("exchanged_elements") and run.rank == 1:
                local = model[1].base.weight.grad.to_local()
                local[0, :2] = local[0, :2].flip(0)
            clip_in_python(run, model.parameters(), 0.5)
            optimizer.step()
            model.zero_grad()


@job(
    2,
    ok=CORRECT,
    tiny_change_in_transit=defect("model"),
    doubled_gradient=defect("2", "wrong-scale"),
)
def scheduled_pipeline(run):
    """PyTorch's own schedule, whose first step also runs on memory that was never written."""
    layers = [nn.Linear(12, 12), nn.Tanh(), nn.Linear(12, 12), nn.LayerNorm(12), nn.Linear(12, 12)]
    model, x = nn.Sequential(*layers).to(run.dtype), run.randn(8, 12)

    def loss(y, target):
        return F.mse_loss(y.float()[1::2], target.float()[1::2], reduction="sum")

    if not run.sharded:
        with run.capture(model):
            loss(model(x), x).backward()
        return
    model = nn.Sequential(*(layers[2:] if run.rank else layers[:2]))
    if run.has("tiny_change_in_transit") and run.rank:
        model.register_forward_pre_hook(lambda _module, args: args[0] + 1e-6)
    if run.has("doubled_gradient"):
        layers[2].weight.register_hook(lambda gradient: 2 * gradient)
    stage = PipelineStage(model, run.rank, 2, torch.device("cpu"))
    schedule = Schedule1F1B(stage, 4, loss_fn=loss, scale_grads=False)
    with run.capture(model):
        schedule.step(target=x) if run.rank else schedule.step(x)


@job(2, ok=CORRECT, stale_closure=defect("*"))
def closures(run):
    """L-BFGS runs the passes itself, between changes of the parameters."""
    model, x = (
        nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 6)).to(run.dtype),
        run.randn(9, 6),
    )
    optimizer = torch.optim.LBFGS(model.parameters(), 0.1, max_iter=3)

    def closure():
        model.zero_grad()
        loss = (model(run.share(x)) - run.share(x)).float().square().sum()
        loss.backward()
        sum_gradients(run, list(model.parameters())[run.has("stale_closure") :])
        loss = loss.detach()
        if run.sharded:
            dist.all_reduce(loss)
        return loss

    with run.capture(model):
        optimizer.step(closure)


@job(3, ok=CORRECT, wrong_replica=defect("1"), one_row_left_out=inconclusive("lacks"))
def sharded_output(run):
    """With no backward pass, the ranks' outputs are the end result: here, their own classes."""
    model, x = (
        nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 50)).to(run.dtype),
        run.randn(6, 8),
    )
    model[2].weight.data, model[2].bias.data = (
        run.share(model[2].weight.data),
        run.share(model[2].bias.data),
    )
    model[1].approximate = "tanh" if run.has("wrong_replica") and run.rank == 2 else "none"
    with run.capture(model), torch.no_grad():
        model(x[run.has("one_row_left_out") :])


@job(1, ok=CORRECT, doubled_inside=defect("model", "wrong-scale"))
def frozen(run):
    """Only the input has a gradient."""
    model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 4)).to(run.dtype)
    if run.has("doubled_inside"):
        model[1].register_full_backward_pre_hook(lambda _module, given: (given[0] * 2,))
    with run.capture(model.requires_grad_(False)):
        model(run.randn(6, 8).requires_grad_()).square().sum().backward()


@job(1, ok=CORRECT, other_rate=defect("optimizer", "wrong-update"))
def rebinding(run):
    """An update that writes to no parameter, and is too small to change any value in bf16."""
    model = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 4)).to(run.dtype)
    with run.capture(model):
        model(run.randn(6, 8)).square().sum().backward()
        for parameter in model.parameters():
            parameter.data = parameter.data - (1 + run.has("other_rate")) * 1e-7 * parameter.grad


@job(2, ok=CORRECT, ok_rescaled=CORRECT, unreduced=defect("*", "missing-reduction"))
def reduced_in_a_hook(run):
    """A row-parallel layer leaves its sum to a hook on the next one."""
    model = nn.Sequential(nn.Linear(8, 12, bias=False), nn.Linear(12, 8)).to(run.dtype)
    model[0].weight = nn.Parameter(run.share(model[0].weight.detach(), 1).clone())
    if run.sharded and not run.has("unreduced"):
        model[1].register_forward_pre_hook(lambda _module, args: SumForward.apply(*args))
    if run.case == "ok_rescaled":
        model[1].register_forward_pre_hook(lambda _module, args: args[0] * 3)
    with run.capture(model):
        model(run.share(run.randn(6, 8), 1)).float().square().sum().backward()
