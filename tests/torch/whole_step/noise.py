"""Correct code whose twins part by more than usual, and passes that would prove little."""

import torch
import torch.distributed as dist
from jobs.kernels import raw_tanh
from ranks import CORRECT, SumForward, gather, inconclusive, job, mlp, sum_gradients
from torch import nn

PASSES = {"verdicts": ["identical", "rounding"], "sensitivity": 1.001e-3, "dtype": "float32"}
RAW_TANH = raw_tanh("deep")


class Block(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.linear, self.activation = nn.Linear(8, 8), RAW_TANH if run.sharded else torch.tanh

    def forward(self, x):
        return x + self.activation(self.linear(x))


@job(
    2,
    ok_in_fp32=PASSES,
    in_bf16=inconclusive(
        "could be tested only to", dtype="bfloat16", passes_with="--sensitivity 50"
    ),
)
def raw_kernels(run):
    """Eight layers and three steps, with a twin lost in each."""
    model = nn.Sequential(*(Block(run) for _ in range(8))).to(run.dtype)
    batches = run.randn(3, 16, 8)
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    with run.capture(model):
        for x in batches:
            optimizer.zero_grad()
            (model(run.share(x)).float().square().sum() / 128).backward()
            sum_gradients(run, model.parameters())
            optimizer.step()


@job(2, ok_whitened_before=PASSES)
def advantages(run):
    model, x, rewards = mlp(run), run.randn(16, 8), torch.randn(16) + 3
    rewards = run.share(rewards)
    moments = torch.stack([rewards.sum(), rewards.square().sum()]) / 16
    if run.sharded:
        dist.all_reduce(moments)
    deviation = (moments[1] - moments[0] ** 2).sqrt() if run.sharded else rewards.std(correction=0)
    weights = (rewards - moments[0]) / deviation
    with run.capture(model):
        ((model(run.share(x)).log_softmax(1)[:, 0] - 20) * weights).sum().backward()
        sum_gradients(run, model.parameters())


@job(2, ok_eigenvalues=PASSES, ok_distances=PASSES)
def ill_conditioned(run):
    model, x = mlp(run), run.randn(32, 8)
    with run.capture(model):
        y = model(run.share(x))
        if run.case == "ok_eigenvalues":
            covariance = SumForward.apply(y.T @ y, None) if run.sharded else y.T @ y
            values, vectors = torch.linalg.eigh(covariance + 1e3 * torch.eye(8))
            loss = (vectors.square() * values.log() * torch.arange(8.0)).cumsum(0).square().sum()
        else:
            loss = torch.cdist(y + 30, (gather(run, y, 32) if run.sharded else y) + 30).sum()
        loss.backward()
        sum_gradients(run, model.parameters())


LOST = {"verdicts": ["precision-loss"], "place": "optimizer", "dtype": "bfloat16"}


@job(2, ok=CORRECT | {"dtype": "bfloat16"}, no_masters=LOST)
def small_updates(run):
    """Each is under half a last place of a bf16 weight."""
    model, x = mlp(run), run.randn(8, 8)
    parameters = list(model.parameters())
    masters = parameters if run.has("no_masters") else [p.detach().float() for p in parameters]
    optimizer = torch.optim.SGD(masters, 1e-5)
    with run.capture(model):
        model(run.share(x)).float().square().sum().backward()
        sum_gradients(run, parameters)
        for master, parameter in zip(masters, parameters, strict=True):
            master.grad = parameter.grad.to(master.dtype)
        optimizer.step()
        for master, parameter in zip(masters, parameters, strict=True):
            parameter.data.copy_(master.data)
