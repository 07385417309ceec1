"""Writes pairs of captures, each with one gap or oddity: make_small_captures.py FOLDER"""

import copy
import sys
from contextlib import suppress
from pathlib import Path

import torch
from shardiff_capture import capture
from torch import nn
from torch.utils.checkpoint import checkpoint

WIDTH = 32


class Chain(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(50, WIDTH)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.between = lambda x: x
        self.call = lambda layer, x: layer(x)

    def forward(self, tokens):
        x = self.embedding(tokens)
        for number, layer in enumerate(self.layers):
            x = self.call(layer, self.between(x) if number == 2 else x).tanh()
        return x


class Norm(nn.Module):
    """The subclasses' names say nothing about what they compute."""

    def __init__(self, centred, offset, dtype):
        super().__init__()
        self.centred, self.offset, self.eps = centred, offset, 1e-6
        self.weight = nn.Parameter((1 - offset + torch.randn(WIDTH) / 8).to(dtype))

    def forward(self, x):
        wide = x.float()
        wide = wide - wide.mean(-1, keepdim=True) if self.centred else wide
        unit = wide * (wide.square().mean(-1, keepdim=True) + self.eps).rsqrt()
        return (unit * (self.offset + self.weight.float())).to(x.dtype)


class GatedRMSNorm(Norm):
    def forward(self, x, gate):
        return super().forward(x) * gate.sigmoid()


class RoundingLinear(nn.Linear):
    def forward(self, x):
        return super().forward(x).bfloat16().float()


def step(model, loss_scale):
    (model(torch.arange(48)).square().sum() * loss_scale).backward()


def pair(folder, model, change=lambda model: None, loss_scale=1, **options):
    model.zero_grad()
    other = copy.deepcopy(model)
    change(other)
    with capture(model, folder / "full", shadow=False):
        step(model, loss_scale)
    with suppress(ZeroDivisionError), capture(other, folder / "sharded", shadow=False, **options):
        step(other, loss_scale)


def setting(name, value):
    return lambda model: setattr(model, name, value)


def hooked(name, change):
    return lambda model: model.get_parameter(name).register_hook(change)


def after_rounding(between):
    def change(model):
        model.embedding.register_forward_hook(lambda _module, _args, x: x / 3 * 3)
        model.between = between

    return change


def relu_near_tie(value):
    def call(layer, x):
        y = layer(x)
        tie = torch.arange(y.numel()).view_as(y) == 5
        return torch.where(tie, y - y.detach() + value, y).relu()

    return call


def detach_embedding(model):
    model.embedding.weight.grad = torch.ones_like(model.embedding.weight)
    model.embedding.register_forward_hook(lambda _module, _args, x: x.detach())


class ScaledGradientLayerNorm(nn.LayerNorm):
    factor = 1

    def forward(self, x):
        weight = self.weight.view_as(self.weight)
        weight.register_hook(lambda grad: grad * self.factor)
        return torch.layer_norm(x, self.normalized_shape, weight, self.bias)


def one_nan(x):
    return x + torch.where(torch.arange(x.numel()).view_as(x) == 5, torch.nan, 0)


def main():
    root = Path(sys.argv[1])
    torch.manual_seed(0)
    chain = Chain()
    pair(root / "same", chain)
    pair(root / "nan", chain, setting("between", one_nan))
    pair(root / "detached", chain, setting("between", torch.Tensor.detach))
    pair(root / "frozen", chain, lambda model: model.layers[1].weight.requires_grad_(False))
    pair(root / "scaled", chain, setting("between", lambda x: x * 1.01))
    pair(root / "zero-row", chain, after_rounding(lambda x: x * (torch.arange(48) != 7)[:, None]))
    pair(root / "rounded", chain, after_rounding(lambda x: x))
    pair(root / "nan-grad", chain, hooked("embedding.weight", lambda grad: grad / 0))
    pair(root / "zero-gradients", chain, loss_scale=0)
    pair(root / "stale-grad", chain, detach_embedding)
    pair(root / "renamed", chain, rename=lambda name: name.replace("layers.3", "head"))
    pair(root / "compiled", chain, lambda model: model.layers[1].compile())
    pair(root / "only", chain, only="layers.[01]")
    reentrant = setting("call", lambda layer, x: checkpoint(layer, x, use_reentrant=True))
    pair(root / "reentrant", chain, reentrant)
    # The second run raises, in the folder of a first that was whole and had another rank.
    pair(root / "raised", chain)
    earlier = root / "raised" / "sharded" / "rank0.safetensors"
    earlier.with_stem("rank1").write_bytes(earlier.read_bytes())
    pair(root / "raised", chain, setting("between", lambda x: 1 / 0))

    for dtype in (torch.float32, torch.bfloat16):
        model = Chain().to(dtype)
        model.layers = nn.ModuleList(
            type(name, (Norm,), {})(centred, offset, dtype)
            for name in ("GemmaRMSNorm", "OtherRMSNorm", "OtherLayerNorm")
            for centred in (False, True)
            for offset in (0, 1)
        )
        pair(root / f"norms-{dtype}", model)

    # One input of a ReLU is just above zero on one side, and just below on the other.
    relu = Chain()
    relu.call = relu_near_tie(1e-7)
    pair(root / "relu-tie", relu, setting("call", relu_near_tie(-1e-7)))

    gated = Chain()
    gated.layers[2] = GatedRMSNorm(False, 0, torch.float32)
    gated.call = lambda layer, x: layer(x, x) if isinstance(layer, Norm) else layer(x)
    pair(root / "gated", gated)

    # PyTorch's CPU kernel adds this norm's parameter gradients in bf16.
    for number in range(8):
        model = Chain()
        model.layers = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(4))
        nudged = setting("between", lambda x: (x.float() * (1 + torch.randn(x.shape) / 500)).to(x))
        pair(root / f"near-limit-{number}", model.bfloat16(), nudged)

    model.layers[3] = ScaledGradientLayerNorm(WIDTH).bfloat16()
    pair(root / "factor-in-noise", model, lambda model: setattr(model.layers[3], "factor", 1.3))

    chain.layers[1] = RoundingLinear(WIDTH, WIDTH)
    pair(root / "shared", chain)


if __name__ == "__main__":
    main()
