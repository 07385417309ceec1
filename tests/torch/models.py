"""A small Llama-style model, two ways of sharding it, and a model of awkward layers."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

WIDTH, HEAD, INNER, VOCABULARY = 64, 16, 96, 48
COLUMN, ROW = ("q", "k", "v", "gate", "up"), ("o", "down")


class LlamaRMSNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(1 + torch.randn(WIDTH) / 5)
        self.variance_epsilon = 1e-5

    def forward(self, x):
        wide = x.float()
        return self.weight * (
            wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + self.variance_epsilon)
        ).to(x.dtype)


class Layer(nn.Module):
    def __init__(self, bias):
        super().__init__()
        self.norm1, self.norm2 = LlamaRMSNorm(), LlamaRMSNorm()
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH, bias) for _ in range(4))
        self.gate, self.up = (nn.Linear(WIDTH, INNER, bias) for _ in range(2))
        self.down = nn.Linear(INNER, WIDTH, bias)
        self.causal = True

    def forward(self, x):
        h = self.norm1(x)
        q, k, v = (p(h).unflatten(-1, (-1, HEAD)).transpose(1, 2) for p in (self.q, self.k, self.v))
        x = x + self.o(
            F.scaled_dot_product_attention(q, k, v, is_causal=self.causal)
            .transpose(1, 2)
            .flatten(2)
        )
        h = self.norm2(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


class Llama(nn.Module):
    def __init__(self, bias):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.Sequential(*(Layer(bias) for _ in range(3)))
        self.norm, self.head = LlamaRMSNorm(), nn.Linear(WIDTH, VOCABULARY, False)

    def forward(self, tokens):
        return self.head(self.norm(self.layers(self.embed(tokens))))


def shard_with_dtensor(model, mesh, sequence):
    tokens = Shard(1) if sequence else Replicate()
    plan = {f"layers.*.{name}": ColwiseParallel(input_layouts=tokens) for name in COLUMN}
    plan |= {f"layers.*.{name}": RowwiseParallel(output_layouts=tokens) for name in ROW}
    plan["head"] = ColwiseParallel(input_layouts=tokens, output_layouts=Replicate())
    if sequence:
        plan["embed"] = RowwiseParallel(input_layouts=Replicate(), output_layouts=tokens)
        plan |= {
            name: SequenceParallel(use_local_output=True)
            for name in ("layers.*.norm1", "layers.*.norm2", "norm")
        }
    parallelize_module(model, mesh, plan)


class SumOverRanks(torch.autograd.Function):
    """All-reduces in one of the two passes, and copies in the other."""

    @staticmethod
    def forward(context, x, in_forward):
        context.in_forward, x = in_forward, x.clone()
        if in_forward:
            dist.all_reduce(x)
        return x

    @staticmethod
    def backward(context, grad):
        grad = grad.clone(memory_format=torch.contiguous_format)
        if not context.in_forward:
            dist.all_reduce(grad)
        return grad, None


def own_chunk(tensor, dim, rank=None):
    return nn.Parameter(
        tensor.detach()
        .chunk(dist.get_world_size(), dim)[dist.get_rank() if rank is None else rank]
        .clone()
    )


class ColumnParallelLinear(nn.Module):
    def __init__(self, whole):
        super().__init__()
        self.weight, self.bias, self.fault = (
            own_chunk(whole.weight, 0),
            own_chunk(whole.bias, 0),
            None,
        )

    def forward(self, x):
        x = x if self.fault == "missing-reduction" else SumOverRanks.apply(x, False)
        weight = self.weight
        if self.fault == "low-precision-operands":
            x, weight = x.bfloat16().float(), weight.bfloat16().float()
        return torch.matmul(x, weight.t()) + self.bias


class RowParallelLinear(nn.Module):
    def __init__(self, whole):
        super().__init__()
        self.weight, self.bias, self.fault = own_chunk(whole.weight, 1), whole.bias, None

    def forward(self, x):
        partial = F.linear(x, self.weight)
        if self.fault == "missing-reduction":
            return partial + self.bias
        if self.fault == "bias-per-rank":
            return SumOverRanks.apply(partial + self.bias, True)
        if self.fault == "low-precision-reduction":
            partial = partial.bfloat16()
        total = SumOverRanks.apply(partial, True).to(x.dtype)
        return (total / dist.get_world_size() if self.fault == "wrong-scale" else total) + self.bias


def shard_as_megatron(model):
    for layer in model.layers:
        for name in COLUMN + ROW:
            setattr(
                layer,
                name,
                (ColumnParallelLinear if name in COLUMN else RowParallelLinear)(
                    getattr(layer, name)
                ),
            )


class Conv1D(nn.Module):
    """A linear layer with its weight stored [in, out], as GPT-2 has."""

    def __init__(self):
        super().__init__()
        self.weight, self.bias = (
            nn.Parameter(torch.randn(WIDTH, INNER) / 8),
            nn.Parameter(torch.randn(INNER)),
        )

    def forward(self, x):
        return torch.addmm(self.bias, x.flatten(0, 1), self.weight).view(*x.shape[:-1], INNER)


def offload(layer):
    """Leaves a layer without its weight except inside its own forward."""
    real, empty, forward = layer.weight, nn.Parameter(layer.weight.to("meta")), layer.forward

    def load_and_run(x):
        layer.weight, real.grad = real, None  # the model's zero_grad() cannot reach it
        result = forward(x)
        layer.weight = empty
        return result

    layer.weight, layer.forward = empty, load_and_run


class OddLayers(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.conv = (
            nn.Embedding(VOCABULARY, WIDTH),
            nn.LayerNorm(WIDTH, eps=1e-3),
            Conv1D(),
        )
        self.twice, self.offloaded = nn.Linear(INNER, INNER), nn.Linear(INNER, WIDTH)

    def forward(self, tokens):
        x = F.relu(self.conv(self.norm(self.embed(tokens))), inplace=True)
        x = self.twice(F.relu(self.twice(x), inplace=True))
        return F.linear(self.offloaded(x), self.embed.weight)
