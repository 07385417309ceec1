"""Hand-written tensor, pipeline and expert parallelism, on plain tensors."""

import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
import torch.nn.functional as F
from ranks import CORRECT, SumBackward, SumForward, defect, job, sum_gradients
from torch import nn


class Split(nn.Linear):
    """With `sections`, this rank's rows of each section. Without, its columns."""

    def __init__(self, run, whole, sections=0, fault=None):
        super().__init__(1, 1)
        self.sections, self.fault = sections, fault
        weight, bias = whole.weight.data, whole.bias.data
        if sections:
            weight, bias = (
                torch.cat([run.share(s) for s in t.chunk(sections)]) for t in (weight, bias)
            )
        else:
            weight = run.share(weight, 1)
        self.weight, self.bias = nn.Parameter(weight.clone()), nn.Parameter(bias.clone())

    def forward(self, x):
        if self.sections:
            return F.linear(
                x if self.fault == "no_backward_sum" else SumBackward.apply(x),
                self.weight,
                self.bias,
            )
        if self.fault == "bias_per_rank":
            return SumForward.apply(F.linear(x, self.weight, self.bias))
        y = F.linear(x, self.weight)
        return (y if self.fault == "no_forward_sum" else SumForward.apply(y)) + self.bias * (
            self.fault != "no_forward_sum"
        )


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.RMSNorm(20), nn.Linear(20, 100), nn.Linear(50, 20)
        nn.init.zeros_(self.up.bias), nn.init.zeros_(self.down.bias)

    def forward(self, x):
        gate, value = self.up(self.norm(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * value + 0.1 * gate)


@job(
    3,
    ok=CORRECT,
    ok_compact=CORRECT,
    ok_inference=CORRECT,
    no_forward_sum=defect("2.down", "missing-reduction"),
    no_backward_sum=defect("2.up", "missing-reduction"),
    compact_tiny_scale=defect("2"),
    other_weight=defect("2.down", "inputs-differ"),
    reversed_bias_gradient=defect("2.up", "shard-order"),
    renamed=CORRECT,
)
def gated_mlp(run):
    """A fused gate and value, with 50 features each on 3 ranks."""
    model = nn.Sequential(nn.Linear(6, 20), Gated(), Gated(), Gated(), nn.Linear(20, 3)).to(
        run.dtype
    )
    x, y = run.randn(2, 9, 6), run.randn(2, 9, 3)
    for number in (1, 2, 3) if run.sharded else ():
        fault, block = run.case if number == 2 else None, model[number]
        block.up, block.down = Split(run, block.up, 2, fault), Split(run, block.down, 0, fault)
    if run.has("other_weight") and run.rank == 1:
        model[2].down.weight.data[3, 4] *= 1.02
    if run.has("compact_tiny_scale"):
        model[2].register_forward_hook(lambda _module, _args, output: output * 1.000001)
    if run.has("reversed_bias_gradient"):
        model[2].up.bias.register_hook(lambda gradient: gradient.flip(0))
    rename = (lambda name: name.replace("4", "head")) if run.has("renamed") else str
    with run.capture(model, compact="compact" in run.case, rename=rename):
        loss = F.mse_loss(model(x), y)
        if run.case != "ok_inference":
            loss.backward()


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(12, 6, bidirectional=True, batch_first=True)

    def forward(self, x):
        return self.lstm(x)[0] + x


@job(2, ok=CORRECT, halved_in_transit=defect("model", "wrong-scale"), tiny_scale=defect("3"))
def lstm_pipeline(run):
    """Three layers and one, each stage numbered from zero, in micro-batches of 3 and 2."""
    model, x = nn.Sequential(*(Recurrent() for _ in range(4))).to(run.dtype), run.randn(5, 7, 12)
    if run.has("tiny_scale"):
        model[3].register_forward_hook(lambda _module, _args, output: output * 1.00001)
    if run.sharded:
        model = nn.Sequential(*(model[3:] if run.rank else model[:3]))
    with run.capture(model):
        for batch in x.tensor_split(run.world):
            if not run.sharded:
                model(batch).float().square().sum().backward()
            elif run.rank == 0:
                hidden, gradient = model(batch), torch.empty_like(batch)
                dist.send(hidden.detach().contiguous(), 1)
                dist.recv(gradient)
                hidden.backward(gradient / (2 if run.has("halved_in_transit") else 1))
            else:
                hidden = torch.empty_like(batch)
                dist.irecv(hidden, 0).wait()
                model(hidden.requires_grad_()).float().square().sum().backward()
                dist.isend(hidden.grad.contiguous(), 0).wait()


class Mixture(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.run, self.router = run, nn.Linear(16, 4)
        experts = [nn.Sequential(nn.Linear(16, 24), nn.GELU(), nn.Linear(24, 16)) for _ in range(4)]
        self.experts = nn.ModuleList(
            experts[2 * run.rank : 2 * run.rank + 2] if run.sharded else experts
        )

    def exchange(self, x, sent, received):
        if not self.run.sharded:
            return x
        return differentiable.all_to_all_single(x.new_empty(sum(received), 16), x, received, sent)

    def forward(self, x):
        weight, chosen = self.router(x).softmax(-1).max(-1)
        order, counts = chosen.argsort(stable=True), chosen.bincount(minlength=4)
        arriving = counts.clone()
        if self.run.sharded:
            dist.all_to_all_single(arriving, counts)
        sent, received = (c.view(self.run.world, -1).sum(1).tolist() for c in (counts, arriving))
        parts = self.exchange(x[order], sent, received).split(arriving.tolist())
        y = torch.cat([self.experts[i % len(self.experts)](part) for i, part in enumerate(parts)])
        back = order if self.run.has("not_unsorted") else order.argsort()
        return x + weight[:, None] * self.exchange(y, received, sent)[back]


@job(2, ok=CORRECT, not_unsorted=defect("1"), experts_averaged=defect("gradients", "wrong-scale"))
def experts(run):
    model = nn.Sequential(nn.Linear(8, 16), Mixture(run), nn.Linear(16, 4)).to(run.dtype)
    x = run.randn(61, 8) * 3
    with run.capture(model):
        model(run.share(x)).float().square().sum().backward()
        sum_gradients(run, (p for name, p in model.named_parameters() if "experts" not in name))
        for parameter in model[1].experts.parameters() if run.has("experts_averaged") else ():
            parameter.grad /= 2
