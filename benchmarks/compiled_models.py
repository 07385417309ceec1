"""Trains one of five small models under Inductor, for benchmarks/miscompiles.py.

    compiled_models.py MODEL DTYPE [SEED [FILE]]

A seed above 0 plants a fault in one of the C++ kernels that Inductor writes. FILE gets the first
step's gradients.
"""

import random
import re
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._inductor.async_compile import AsyncCompile

ARITHMETIC = re.compile(r"auto (tmp\d+) = ((tmp\d+) ([-+*/]) (tmp\d+));")
OTHER_SIGN = {"+": "-", "-": "+", "*": "+", "/": "*"}
KERNELS_TO_CHOOSE_FROM = 8


class Experts(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.router, self.up, self.down = nn.Linear(32, 4), nn.Linear(32, 128), nn.Linear(32, 32)

    def forward(self, x: Tensor) -> Tensor:
        hidden = torch.unflatten(F.silu(self.up(x)), -1, (4, 32))
        mixed: Tensor = self.down((hidden * self.router(x).softmax(-1)[..., None]).sum(-2))
        return x + mixed


def language_model(name: str) -> tuple[nn.Module, Callable[[Any], Tensor]]:
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 96}
    config = AutoConfig.for_model(name, **sizes, intermediate_size=48, use_cache=False)
    tokens = torch.randint(96, (4, 12))
    model = AutoModelForCausalLM.from_config(config)  # type: ignore[no-untyped-call]
    return model, lambda run: run(tokens, labels=tokens).loss


def build(name: str, dtype: torch.dtype) -> tuple[nn.Module, Callable[[Any], Tensor]]:
    if name in ("llama", "gpt2"):
        return language_model(name)
    layers: list[nn.Module] = {
        "conv": [nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.GELU()],
        "encoder": [nn.TransformerEncoderLayer(32, 4, 64, activation="gelu", batch_first=True)],
        "experts": [nn.RMSNorm(32), Experts(), nn.RMSNorm(32), Experts()],
    }[name]  # type: ignore[assignment]
    x = torch.randn(*((4, 4, 10, 10) if name == "conv" else (4, 12, 32))).to(dtype)
    return nn.Sequential(*layers), lambda run: (run(x).float() - 1).sin().mean()


def plant_fault(seed: int) -> None:
    """One line gets a factor, another operator, or only one of its operands."""
    choose, original = random.Random(seed), AsyncCompile.cpp_pybinding
    kernels_left = choose.randrange(KERNELS_TO_CHOOSE_FROM)

    def compile_with_fault(self: AsyncCompile, types: list[str], source: str) -> Any:
        nonlocal kernels_left
        lines = list(ARITHMETIC.finditer(source))
        kernels_left -= bool(lines)
        if lines and kernels_left == -1:
            line = choose.choice(lines)
            name, value, left, sign, right = line.groups()
            factor = choose.choice([1.0015, 1.003, 1.01])
            scaled = f"({value}) * decltype({value})({factor})"
            wrong = choose.choice(
                [scaled, scaled, scaled, f"{left} {OTHER_SIGN[sign]} {right}", left]
            )
            source = f"{source[: line.start()]}auto {name} = {wrong};{source[line.end() :]}"
        return original(self, types, source)

    AsyncCompile.cpp_pybinding = compile_with_fault  # type: ignore[assignment, method-assign]


def main(name: str, dtype_name: str, seed: str = "0", file: str = "") -> None:
    if int(seed):
        plant_fault(int(seed))
    torch.manual_seed(0)
    model, loss_of = build(name, getattr(torch, dtype_name))
    compiled = torch.compile(model.to(getattr(torch, dtype_name)))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    for _ in range(1 if file else 10):
        loss_of(compiled).backward()  # type: ignore[no-untyped-call]
        if file:
            torch.save([parameter.grad for parameter in model.parameters()], file)
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    main(*sys.argv[1:])
