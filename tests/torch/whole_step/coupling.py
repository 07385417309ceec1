"""Code in which a sample's result depends on the other samples."""

import torch
import torch.nn.functional as F
from ranks import CORRECT, SumBackward, SumForward, defect, gather, job, mlp, sum_gradients
from torch import nn


@job(
    2,
    ok_as_micro_batches=CORRECT | {"dtype": "float32"},
    local=defect("1", "local-statistics", says="BatchNorm"),
    local_under_ddp=defect("1", "local-statistics", says="BatchNorm"),
)
def batch_norm(run):
    norm = nn.BatchNorm1d(8, track_running_stats="local" in run.case)
    model = nn.Sequential(nn.Linear(8, 8), norm, mlp(run))
    model, x = model.to(run.dtype), run.randn(16, 8)
    model = nn.parallel.DistributedDataParallel(model) if run.has("local_under_ddp") else model
    parts = [run.share(x)] if run.sharded or "local" in run.case else x.chunk(2)
    with run.capture(model):
        for part in parts:
            model(part).float().square().sum().backward()
        sum_gradients(run, model.parameters())


@job(2, ok=CORRECT, local=defect("loss", "local-statistics", line="left @ others.T"))
def negatives(run):
    model, x = mlp(run), run.randn(12, 2, 8)
    with run.capture(model):
        left, right = model(run.share(x)).float().unbind(1)
        is_gathered = run.has("ok")
        others = gather(run, right, 12) if is_gathered else right
        scores = left @ others.T
        targets = torch.arange(len(left)) + 6 * run.rank * is_gathered
        F.cross_entropy(scores, targets, reduction="sum").backward()
        sum_gradients(run, model.parameters())


@job(
    2,
    ok=CORRECT,
    local=defect("loss", "local-statistics"),
    counted_on_each_rank=defect("loss", "wrong-scale", says="term"),
)
def balance_loss(run):
    model, x = mlp(run), run.randn(16, 8)
    with run.capture(model):
        y = model(run.share(x)).float()
        load = y.softmax(1).mean(0)
        if run.has("ok"):
            load = SumForward.apply(load, None) / 2
        balance = 8 * load.square().sum()
        weight = 0.1 / (2 if run.has("local") else 1)
        (y.square().sum() + weight * balance).backward()
        sum_gradients(run, model.parameters())


@job(2, ok=CORRECT, mean_of_means=defect("loss", "token-weights", line="/ count"))
def own_padding(run):
    """Each rank pads to its own longest sequence."""
    model = nn.Sequential(nn.Embedding(20, 8), mlp(run)).to(run.dtype)
    sequences = [torch.randint(1, 20, (length,)) for length in (9, 6, 4, 2)]
    own = sequences[2 * run.rank :][: 4 // run.world]
    tokens = nn.utils.rnn.pad_sequence(own, batch_first=True)
    targets = (tokens % 8).masked_fill(tokens == 0, -100).flatten()
    count = 2 * sum(map(len, own)) if run.has("mean_of_means") else 21
    with run.capture(model):
        logits = model(tokens).float().flatten(0, 1)
        loss = F.cross_entropy(logits, targets, reduction="sum") / count
        (loss / 4).backward()
        sum_gradients(run, model.parameters())


class SplitExperts(nn.Module):
    """Every rank has all tokens and the router, and its own experts."""

    def __init__(self, run):
        super().__init__()
        self.run, self.router = run, nn.Linear(8, 4, bias=False)
        self.experts = nn.Parameter(run.share(torch.randn(4, 8, 8)).clone())

    def forward(self, x):
        run, gates = self.run, self.router(x).softmax(1)
        if run.sharded:
            x = SumBackward.apply(x)
            gates = gates if run.has("gates_unreduced") else SumBackward.apply(gates)
        y = ((x @ self.experts).tanh() * run.share(gates.T)[..., None]).sum(0)
        return SumForward.apply(y) if run.sharded else y


@job(2, ok=CORRECT, gates_unreduced=defect("1*", "missing-reduction"))
def split_experts(run):
    """The input's gradient has one term that is reduced, and one that is not."""
    model = nn.Sequential(nn.Linear(8, 8), SplitExperts(run)).to(run.dtype)
    with run.capture(model):
        model(run.randn(12, 8)).float().square().sum().backward()
