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


NARROWED = {"verdicts": ["precision-loss"], "dtype": "bfloat16"}


@job(
    2,
    ok=CORRECT | {"dtype": "bfloat16"},
    ok_signs=CORRECT | {"dtype": "bfloat16"},
    activations=NARROWED | {"line": "float8_e4m3fn"},
    gradients=NARROWED | {"line": "float8_e4m3fn", "cause": "low-precision-reduction"},
)
def sent_as_fp8(run):
    """fp8 is only 16 times as coarse as bf16. It holds signs exactly."""
    model, x = mlp(run), run.randn(16, 8)

    def as_sent(tensor, case):
        return tensor.to(torch.float8_e4m3fn).to(run.dtype) if run.has(case) else tensor

    with run.capture(model):
        hidden = as_sent(
            model[1](model[0](as_sent(run.share(x).sign(), "ok_signs"))), "activations"
        )
        model[2](hidden).float().square().sum().backward()
        for parameter in model.parameters():
            parameter.grad = as_sent(parameter.grad, "gradients")
        sum_gradients(run, model.parameters())


class Stage(nn.Module):
    def __init__(self, layers, kept):
        super().__init__()
        self.layers = nn.ModuleDict({str(number): layers[number] for number in kept})

    def forward(self, x):
        for layer in self.layers.values():
            x = layer(x)
        return x


@job(
    2,
    ok=CORRECT | {"dtype": "bfloat16"},
    in_fp8=NARROWED | {"line": "else y.to(torch.float8_e4m3fn)"},
    as_bytes=inconclusive("could be tested only to", dtype="bfloat16"),
)
@torch.no_grad()
def between_stages(run):
    stage = Stage(mlp(run), ((0, 1), (2,))[run.rank] if run.sharded else (0, 1, 2))
    x = run.randn(16, 12 if run.rank == 1 else 8)
    with run.capture(stage):
        if run.rank == 1:
            x = x.to(torch.float8_e4m3fn) if run.has("as_bytes") else x
            dist.recv(x.view(torch.uint8) if run.has("as_bytes") else x, 0)
        y = stage(x.to(run.dtype))
        if run.sharded and run.rank == 0:
            y = y if run.case == "ok" else y.to(torch.float8_e4m3fn)
            dist.send(y.view(torch.uint8) if run.has("as_bytes") else y.to(run.dtype), 1)
