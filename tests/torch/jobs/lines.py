"""Faults whose line is asked for. `line` is a piece of its text."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from jobs.sequences import Decoder, causal, summed_loss
from ranks import CORRECT, SumBackward, SumForward, defect, job, sum_gradients
from torch import nn

HEADS, FEATURES = 4, 6
WIDTH = HEADS * FEATURES


@job(1, ok=CORRECT, late_mask=defect("layers.0", "wrong-mask"))
def documents(run):
    """The reference trains on one document after another. The candidate packs them in one row."""
    model, texts = Decoder().to(run.dtype), [torch.randint(30, (n,)) for n in (7, 4, 9)]
    owners = torch.cat([torch.full_like(text, number) for number, text in enumerate(texts)])
    owners = torch.cat([owners[:1], owners[:-1]]) if run.has("late_mask") else owners
    batches = [(text, torch.arange(len(text)), text.roll(-1), causal(len(text))) for text in texts]
    if run.sharded:
        packed = [torch.cat(parts) for parts in list(zip(*batches, strict=True))[:3]]
        batches = [(*packed, causal(len(owners)) & (owners == owners[:, None]))]
    with run.capture(model):
        for ids, positions, targets, visible in batches:
            summed_loss(model(ids[None], positions, visible), targets[None]).backward()


class Ring(torch.autograd.Function):
    """Each rank's queries meet one rank's keys after another."""

    @staticmethod
    def forward(context, q, k, v, run):
        keys, values = ([t.new_empty(t.shape) for _ in range(run.world)] for t in (k, v))
        dist.all_gather(keys, k.contiguous())
        dist.all_gather(values, v.contiguous())
        scores = [q @ block.mT * FEATURES**-0.5 for block in keys]
        total = torch.cat(scores, -1).logsumexp(-1, keepdim=True)
        weights = [(each - total).exp() for each in scores]
        y = sum(each @ block for each, block in zip(weights, values, strict=True))
        context.saved = q, y.clone(), keys, values, weights, run
        return y

    @staticmethod
    def backward(context, gradient):
        q, y, keys, values, weights, run = context.saved
        for_q, for_k, for_v = torch.zeros_like(q), [], []
        for k, v, p in zip(keys, values, weights, strict=True):
            for_scores = p * (gradient @ v.mT - (gradient * y).sum(-1, True)) * FEATURES**-0.5
            for_q = for_scores @ k if run.has("last_block_only") else for_q + for_scores @ k
            for_k.append(for_scores.mT @ q * (1.01 if run.has("keys_scaled") else 1))
            for_v.append(p.mT @ gradient)
        both = torch.stack([torch.stack(for_k), torch.stack(for_v)])
        dist.all_reduce(both)
        return for_q, both[0, run.rank], both[1, run.rank], None


class Attention(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.attend = attend
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH, False) for _ in range(4))

    def forward(self, x):
        q, k, v = (
            f(x).unflatten(-1, (-1, FEATURES)).transpose(1, 2) for f in (self.q, self.k, self.v)
        )
        return self.o(self.attend(q, k, v).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(WIDTH), Attention(attend)

    def forward(self, x):
        return x + self.attention(self.norm(x))


@job(
    2,
    ok=CORRECT,
    last_block_only=defect("1.attention", line="for_q = for_scores"),
    keys_scaled=defect("1.attention", "wrong-scale", line="for_k.append"),
)
def ring(run):
    attend = (lambda *qkv: Ring.apply(*qkv, run)) if run.sharded else F.scaled_dot_product_attention
    model, x = nn.Sequential(Block(attend), Block(attend)).to(run.dtype), run.randn(2, 10, WIDTH)
    with run.capture(model):
        model(run.share(x, 1)).float().square().sum().backward()
        sum_gradients(run, model.parameters())


@job(
    2,
    ok=CORRECT,
    local_width=defect("0.attention", "wrong-scale", line="scores = scores / size"),
    largest=defect("0.attention", line="dist.all_reduce(y, dist.ReduceOp.MAX)"),
    mean=defect("0.attention", "wrong-scale", line="SumForward.apply(y) / run.world"),
)
def head_size(run):
    def attend(q, k, v):
        size = FEATURES / (run.world if run.has("local_width") else 1)
        scores = (q @ k.mT).tanh()
        scores = scores / size**0.5
        return (scores.sigmoid() / 10) @ v

    def reduce(_module, _args, y):
        if run.has("mean"):
            return SumForward.apply(y) / run.world
        if not run.has("largest"):
            return SumForward.apply(y)
        dist.all_reduce(y, dist.ReduceOp.MAX)
        return y

    model, x = nn.Sequential(Block(attend)).to(run.dtype), run.randn(2, 10, WIDTH)
    attention = model[0].attention
    for name, dim in {"q": 0, "k": 0, "v": 0, "o": 1}.items() if run.sharded else ():
        layer = getattr(attention, name)
        layer.weight = nn.Parameter(run.share(layer.weight.detach(), dim).clone())
    if run.sharded:
        attention.register_forward_pre_hook(lambda _module, args: SumBackward.apply(*args))
        attention.register_forward_hook(reduce)
    with run.capture(model):
        model(x).float().square().sum().backward()


@job(
    2,
    ok=CORRECT,
    overwritten=defect("gradients", "dropped-terms", line="flat.copy_(part)"),
    largest=defect("gradients", line="ReduceOp.MAX"),
)
def flat_gradient(run):
    """Each micro-batch's gradients go into one buffer in fp32."""
    model = nn.Sequential(nn.Linear(12, 20), nn.Tanh(), nn.Linear(20, 8)).to(run.dtype)
    x, parameters = run.randn(16, 12), list(model.parameters())
    sizes = [p.numel() for p in parameters]
    with run.capture(model):
        flat = torch.zeros(sum(sizes))
        for batch in run.share(x).chunk(2):
            model.zero_grad()
            model(batch).float().square().sum().backward()
            part = torch.cat([p.grad.flatten() for p in parameters])
            if run.has("overwritten"):
                flat.copy_(part)
            else:
                flat.add_(part)
        if run.sharded:
            dist.all_reduce(flat, dist.ReduceOp.MAX if run.has("largest") else dist.ReduceOp.SUM)
        for parameter, gradient in zip(parameters, flat.split(sizes), strict=True):
            parameter.grad.copy_(gradient.view_as(parameter))


@job(2, ok=CORRECT, own_norm=defect("clip", "missing-reduction", line="squares.sqrt()"))
def own_clip(run):
    """Each rank has some of a layer's outputs."""
    model, x = nn.Linear(12, 20, False).to(run.dtype), run.randn(16, 12)
    model.weight = nn.Parameter(run.share(model.weight.detach()).clone())
    with run.capture(model):
        model(x).float().square().sum().backward()
        squares = model.weight.grad.float().square().sum()
        if run.sharded and not run.has("own_norm"):
            dist.all_reduce(squares)
        norm = squares.sqrt()
        factor = (0.1 / norm).clamp(max=1)
        model.weight.grad.mul_(factor)


class Positioned(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(12, 20), nn.Linear(20, 8)

    def forward(self, x, positions):
        angles = positions.float()[:, None] / torch.arange(1, 21)
        return self.last(self.first(x) * angles.cos().to(x.dtype))


@job(2, ok=CORRECT, one_short=defect("model", line="positions = positions - run.rank"))
def own_positions(run):
    model, x = Positioned().to(run.dtype), run.randn(16, 12)
    with run.capture(model):
        positions = run.share(torch.arange(16))
        if run.has("one_short"):
            positions = positions - run.rank
        model(run.share(x), positions).float().square().sum().backward()
        sum_gradients(run, model.parameters())
