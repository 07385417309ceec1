"""One small decoder, written twice: plainly, and as a serving engine would be."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

VOCABULARY, WIDTH, HIDDEN, HEADS, KEY_HEADS, SIZE, EXPERTS = 90, 32, 48, 4, 2, 8, 4
FREQUENCIES = 500.0 ** -(torch.arange(SIZE // 2) / (SIZE // 2))


def linear(inputs, outputs, bias=False):
    layer = nn.Linear(inputs, outputs, bias=bias)
    nn.init.normal_(layer.weight, std=1.3 / inputs**0.5)
    return layer


def rotate(x, cos, sin, neighbours=False):
    a, b = (x[..., ::2], x[..., 1::2]) if neighbours else x.chunk(2, -1)
    parts = [a * cos - b * sin, a * sin + b * cos]
    return torch.stack(parts, -1).flatten(-2) if neighbours else torch.cat(parts, -1)


def route(scores):
    weights, chosen = scores.float().softmax(-1).topk(2)
    return torch.zeros_like(scores).scatter(-1, chosen, weights.to(scores.dtype))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (linear(WIDTH, n * SIZE, True) for n in (HEADS, *[KEY_HEADS] * 2))
        self.o = linear(HEADS * SIZE, WIDTH)

    def forward(self, x):
        angles = torch.arange(x.shape[1])[:, None] * FREQUENCIES
        table = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        q, k, v = (f(x).unflatten(2, (-1, SIZE)).transpose(1, 2) for f in (self.q, self.k, self.v))
        mixed = F.scaled_dot_product_attention(
            rotate(q, *table), rotate(k, *table), v, is_causal=True, enable_gqa=True
        )
        return self.o(mixed.transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = linear(WIDTH, HIDDEN), linear(WIDTH, HIDDEN)
        self.down = linear(HIDDEN, WIDTH)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = linear(WIDTH, EXPERTS)
        self.experts = nn.ModuleList(Mlp() for _ in range(EXPERTS))

    def forward(self, x):
        shares = route(self.router(x))
        return sum(expert(x) * shares[..., [i]] for i, expert in enumerate(self.experts))


class Block(nn.Module):
    def __init__(self, mlp):
        super().__init__()
        self.first, self.attention = nn.RMSNorm(WIDTH, 1e-5), Attention()
        self.second, self.mlp = nn.RMSNorm(WIDTH, 1e-5), mlp()

    def forward(self, x):
        x = x + self.attention(self.first(x))
        return x + self.mlp(self.second(x))


class Decoder(nn.Module):
    def __init__(self, mlp=Mlp):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block(mlp) for _ in range(2))
        self.norm, self.head = nn.RMSNorm(WIDTH, 1e-5), linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


class Product(nn.Module):
    """Its weight is transposed, and may be a stack."""

    def __init__(self, weight, bias=None):
        super().__init__()
        self.weight = nn.Parameter(weight.detach().mT.contiguous())
        self.bias = None if bias is None else nn.Parameter(bias.detach())

    def forward(self, x):
        return x @ self.weight if self.bias is None else x @ self.weight + self.bias


class AddingNorm(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.scale = nn.Parameter(norm.weight.detach().clone())

    def forward(self, branch, stream):
        stream = branch + stream
        return F.rms_norm(stream, (WIDTH,), self.scale, 1e-5), stream


class Stage(nn.Module):
    def __init__(self, run, block, has, slots):
        super().__init__()
        self.has, self.world = has, run.world
        self.before, self.between = AddingNorm(block.first), AddingNorm(block.second)
        a, self.heads = block.attention, HEADS // run.world
        # With more ranks than heads of keys, several ranks have each.
        keys = slice(None) if run.world == 1 else [run.rank * KEY_HEADS // run.world]

        def joined(name):
            q, k, v = (getattr(f, name).unflatten(0, (-1, SIZE)) for f in (a.q, a.k, a.v))
            neighbours = torch.arange(SIZE).view(2, -1).T.flatten()
            parts = run.share(q)[:, neighbours], k[keys][:, neighbours], v[keys]
            return torch.cat(parts).flatten(0, 1)

        bias = joined("bias")
        self.inward = Product(joined("weight"), None if has("no_bias") else bias)
        self.outward = Product(run.share(a.o.weight, 1))
        experts = getattr(block.mlp, "experts", [block.mlp])
        self.chooser = Product(block.mlp.router.weight) if len(experts) > 1 else None
        halves = [[run.share(e.gate.weight), run.share(e.up.weight)] for e in experts]
        if has("halves_cut_together"):
            halves = [[run.share(torch.cat([e.gate.weight, e.up.weight]))] for e in experts]
        self.widen = Product(torch.stack([torch.cat(each) for each in halves]))
        self.narrow = Product(torch.stack([run.share(e.down.weight, 1) for e in experts]))
        if has("one_wrong_row"):
            self.outward.weight.data[3] *= 2
        self.cache = torch.zeros(2, slots, -(-KEY_HEADS // run.world), SIZE, dtype=run.dtype)

    def summed(self, x):
        if self.world > 1 and not self.has("no_reduction"):
            dist.all_reduce(x)
        return x

    def forward(self, branch, stream, table, histories):
        x, stream = self.before(branch, stream)
        keys = self.cache.shape[2]
        q, k, v = self.inward(x).unflatten(1, (-1, SIZE)).split([self.heads, keys, keys], 1)
        q, k = (rotate(each, *table, not self.has("halves_rotated")) for each in (q, k))
        self.cache[:, torch.stack([each[-1] for each in histories])] = torch.stack([k, v])
        scale = SIZE**-0.5 * (1.01 if self.has("slight_scale") else 1)
        mixed = [
            F.scaled_dot_product_attention(
                query[None, :, None],
                *self.cache[:, history].transpose(1, 2)[:, None],
                scale=scale,
                enable_gqa=True,
            ).flatten()
            for query, history in zip(q, histories, strict=True)
        ]
        x, stream = self.between(self.summed(self.outward(torch.stack(mixed))), stream)
        gate, up = self.widen(x).chunk(2, -1)
        results = self.narrow(F.silu(gate) * up)
        if self.chooser is not None:
            shares = route(self.chooser(x))
            shares = shares / shares.sum(1, keepdim=True) if self.has("renormalised") else shares
            results = results * shares.T[..., None]
        return self.summed(results.sum(0)), stream


class Engine(nn.Module):
    """All tokens in one row, a cache in slots, and logits for each request's last token."""

    def __init__(self, run, source, slots=256):
        super().__init__()
        self.run, self.lookup = run, source.embedding
        self.stages = nn.ModuleList(
            Stage(run, block, lambda case, i=i: i == 1 and run.case.endswith(case), slots)
            for i, block in enumerate(source.blocks)
        )
        self.last = AddingNorm(source.norm)
        self.out = Product(F.pad(source.head.weight, (0, 0, 0, 6)))
        angles = torch.arange(64)[:, None] * FREQUENCIES
        self.table = torch.cat([angles.cos(), angles.sin()], 1).to(run.dtype)

    def forward(self, tokens, positions, requests):
        histories = [
            request * 64 + torch.arange(at + 1)
            for at, request in zip(positions.tolist(), requests.tolist(), strict=True)
        ]
        late = self.run.has("late_positions") and len(tokens) == len(requests.unique())
        if "table" in self.run.case:
            table = self.table[positions, None].chunk(2, -1)
        else:
            angles = (positions + late)[:, None, None] * FREQUENCIES
            table = angles.cos().to(self.table.dtype), angles.sin().to(self.table.dtype)
        branch = self.lookup(tokens)
        stream = torch.zeros_like(branch)
        for stage in self.stages:
            branch, stream = stage(branch, stream, table, histories)
        ends = requests.unique_consecutive(return_counts=True)[1].cumsum(0) - 1
        if self.run.has("token_before_last") and len(tokens) > len(ends):
            ends = ends - 1
        ends = ends.flip(0) if self.run.has("requests_exchanged") else ends
        logits = self.out(self.last(branch, stream)[0][ends])[:, :VOCABULARY]
        return logits * 1.5 if self.run.has("logits_scaled") else logits

    def feed(self, *runs):
        """Each is a request's number, its first position, and its tokens."""
        rows = [(t, at + i, request) for request, at, tokens in runs for i, t in enumerate(tokens)]
        return self(*torch.tensor(rows).T)
