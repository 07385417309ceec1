"""The scripts that a PyTorch user would write in place of shardiff. run.py times them.

Each computes the unsharded, sharded and fp64 results, and compares them with assert_close.
"""

import sys
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor

RANKS = 8


def compare(actual: Tensor, expected: Tensor) -> None:
    try:
        torch.testing.assert_close(actual, expected)
    except AssertionError as error:
        print(str(error).splitlines()[2])


def judge(full: list[Tensor], sharded: list[Tensor], exact: list[Tensor]) -> None:
    for one, other, reference in zip(full, sharded, exact, strict=True):
        compare(other, one)
        print([(side - reference).abs().max().item() for side in (one, other)])


def differentiate(function: Callable[..., Tensor], grad: Tensor, *operands: Tensor) -> list[Tensor]:
    leaves = [operand.detach().requires_grad_() for operand in operands]
    output = function(*leaves)
    return [output.detach(), *torch.autograd.grad(output, leaves, grad)]


def both_ways(whole: Callable[..., Tensor], split: Callable[..., Tensor], *tensors: Tensor) -> None:
    wide = (tensor.double() for tensor in tensors)
    judge(
        differentiate(whole, *tensors), differentiate(split, *tensors), differentiate(whole, *wide)
    )


normal = partial(torch.randn, dtype=torch.bfloat16)


def row_linear() -> None:
    def split(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        partials = map(F.linear, x.chunk(RANKS, 1), weight.chunk(RANKS, 1))
        return sum(partials, start=next(partials)) + bias

    both_ways(
        F.linear,
        split,
        normal(512, 4096),
        normal(512, 14336),
        normal(4096, 14336) / 120,
        normal(4096),
    )


def layernorm() -> None:
    def whole(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.layer_norm(x, weight.shape, weight, bias)

    def split(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return torch.cat([whole(part, weight, bias) for part in x.chunk(RANKS)])

    both_ways(whole, split, normal(8192, 4096), normal(8192, 4096), normal(4096), normal(4096))


def clip() -> None:
    def clipped(gradients: list[Tensor], ranks: int) -> list[Tensor]:
        total = torch.stack([part.norm() for g in gradients for part in g.chunk(ranks)]).norm()
        return [total, *(g * (1 / (total + 1e-6)).clamp(max=1) for g in gradients)]

    gradients = [normal(64_000_000) for _ in range(4)]
    judge(
        clipped(gradients, 1),
        clipped(gradients, RANKS),
        clipped([g.double() for g in gradients], 1),
    )


def write_files(first: str, second: str) -> None:
    """Two 256 MiB files that differ in a third of their elements."""
    values = normal(1 << 27)
    save_file({"x": values}, first)
    save_file(
        {"x": torch.where(torch.rand(1 << 27) < 1 / 3, values + normal(1 << 27) / 8, values)},
        second,
    )


def compare_files(first: str, second: str) -> None:
    compare(load_file(second)["x"], load_file(first)["x"])


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
