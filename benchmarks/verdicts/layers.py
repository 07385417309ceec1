"""Layers to judge: their operands, drawn in many ways, and how ranks divide them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from random import Random

import torch
from torch import Tensor

Tensors = dict[str, Tensor]
DTYPES = (torch.float32, torch.float16, torch.bfloat16)

# The dimension along which each sharding cuts a tensor. The others are whole on every rank.
CUTS = {
    "column": {
        "weight": 0,
        "bias": 0,
        "grad_output": 1,
        "output": 1,
        "grad_weight": 0,
        "grad_bias": 0,
    },
    "row": {"weight": 1, "input": 1, "grad_input": 1, "grad_weight": 1},
    "tokens": {"input": 0, "grad_output": 0, "output": 0, "grad_input": 0},
}
# The results of which each rank computes a partial sum.
SUMMED = {"column": ("grad_input",), "row": ("output",), "tokens": ("grad_weight", "grad_bias")}


@dataclass
class Layer:
    kind: str  # linear, layernorm or rmsnorm
    operands: Tensors
    label: str
    eps: float = 1e-5

    @property
    def dtype(self) -> torch.dtype:
        return self.operands["input"].dtype

    def shards(self, sharding: str, ranks: int) -> list[Tensors]:
        """Up to `ranks` of them: torch.chunk gives fewer of a small tensor."""
        cuts = CUTS[sharding]
        chunks = {
            name: t.chunk(ranks, cuts[name]) for name, t in self.operands.items() if name in cuts
        }
        count = len(next(iter(chunks.values())))
        return [
            self.operands | {name: each[rank] for name, each in chunks.items()}
            for rank in range(count)
        ]


def heavy_tails(rows: int, cols: int) -> Tensor:
    """Student's t with two degrees of freedom, which has no variance."""
    return (torch.randn(rows, cols) / torch.empty(rows, cols).exponential_().sqrt()).clamp(
        -300, 300
    )


def uneven(rows: int, cols: int) -> Tensor:
    return torch.randn(rows, cols) * torch.randn(rows, 1).exp() * torch.randn(1, cols).exp()


def outlier_features(rows: int, cols: int) -> Tensor:
    return torch.randn(rows, cols) + 40 * (torch.rand(cols) < 0.02) * torch.randn(cols)


def cross_entropy_gradient(rows: int, cols: int) -> Tensor:
    targets = torch.nn.functional.one_hot(torch.randint(cols, (rows,)), cols)
    return (3 * torch.randn(rows, cols)).softmax(-1) - targets


def padded(rows: int, cols: int) -> Tensor:
    return torch.randn(rows, cols) * (torch.arange(rows) < max(1, rows * 2 // 3))[:, None]


VALUES: dict[str, Callable[[int, int], Tensor]] = {
    "normal": torch.randn,
    "one sign": torch.rand,
    "offset": lambda rows, cols: torch.randn(rows, cols) + 3,
    "relu": lambda rows, cols: torch.randn(rows, cols).relu(),
    "heavy tails": heavy_tails,
    "uneven": uneven,
    "outlier features": outlier_features,
    "padded": padded,
}
GRADIENTS = VALUES | {"cross-entropy": cross_entropy_gradient}


def draw_layer(dice: Random, kind: str, least: int = 1, dtype: torch.dtype | None = None) -> Layer:
    """A layer of odd sizes, none of them below `least`."""

    def size(*limits: int) -> int:
        return dice.randint(least, max(least + 1, dice.choice(limits)))

    dtype = dtype or dice.choice(DTYPES)
    tokens, width = size(1, 8, 70, 300), size(8, 100, 600, 600, 4200)
    outputs = size(8, 100, 400) if kind == "linear" else width
    data, gradient = dice.choice([*VALUES]), dice.choice([*GRADIENTS])
    # The last makes the gradients subnormal.
    scale = (
        dice.choice([1, 1, 1, 1e-3, 1e-6 if dtype == torch.float16 else 1e-39]) if least == 1 else 1
    )
    operands = {
        "input": VALUES[data](tokens, width) * dice.choice([1, 1, 0.05, 8]),
        "grad_output": GRADIENTS[gradient](tokens, outputs) * scale,
    }
    weights = dice.choice(["normal", "normal", "one sign", "heavy tails"])
    if kind == "linear":
        operands["weight"] = VALUES[weights](outputs, width) / math.sqrt(width)
    else:
        operands["weight"] = dice.choice([1, 0.05]) * (
            1 + dice.choice([0, 0.02, 0.3]) * torch.randn(width)
        )
    if kind != "rmsnorm" and dice.random() < 0.6:
        operands["bias"] = torch.randn(outputs) / 4
    label = f"{kind} {tokens}x{width}x{outputs} {dtype}, x {data}, w {weights}, dy {gradient}"
    return Layer(
        kind,
        {name: t.to(dtype) for name, t in operands.items()},
        f"{label} times {scale}",
        dice.choice([1e-5, 1e-6]),
    )
