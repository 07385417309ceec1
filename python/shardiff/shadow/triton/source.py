"""What a kernel's source shows about its fp64 copy."""

from __future__ import annotations

import inspect
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from types import FunctionType, ModuleType
from typing import Any

import torch

# Kernels spell these out, often to only as many digits as fp32 has.
CONSTANTS = (
    math.log(2),
    1 / math.log(2),
    math.sqrt(2),
    math.sqrt(0.5),
    math.pi,
    2 * math.pi,
    math.sqrt(2 / math.pi),
    1 / math.sqrt(2 * math.pi),
    2 / math.sqrt(math.pi),
)
# Longer than the first figure, fp64 has the same number. Shorter than the second, fp32 has another.
CUT_SHORT = (1e-14, 1e-6)
DTYPE_TEST = re.compile(
    r"[=!]= *(?:tl|language)\.(b?float\d+)|(?:tl|language)\.(b?float\d+)\w* *[=!]="
    r"|\.is_((?:fp|bf)\d+)|(bitwidth|itemsize)"
)
ALWAYS_TESTED = {"float32", "float64", "bitwidth", "itemsize"}  # any kernel computes in fp32


@dataclass(frozen=True)
class KernelSource:
    numbers: tuple[Any, ...]
    tested_dtypes: frozenset[str]

    def may_branch_on(self, dtypes: Iterable[torch.dtype]) -> bool:
        """Whether the copy may go another way than the kernel does with such arguments."""
        own = {str(dtype).removeprefix("torch.").partition("_")[0] for dtype in dtypes}
        return not self.tested_dtypes.isdisjoint(own | ALWAYS_TESTED)


def short_constants(numbers: Iterable[Any]) -> set[float]:
    return {
        number
        for number in numbers
        if isinstance(number, float)
        and any(CUT_SHORT[0] < abs(abs(number) / exact - 1) < CUT_SHORT[1] for exact in CONSTANTS)
    }


def globals_used_by(function: FunctionType) -> Iterator[Any]:
    names = function.__code__.co_names
    for value in map(function.__globals__.get, names):
        is_users = isinstance(value, ModuleType) and not value.__name__.startswith("triton")
        yield from map(vars(value).get, names) if is_users else [value]


@cache
def source_of(kernel: FunctionType) -> KernelSource:
    """With that of the functions that it calls, apart from Triton's own."""
    functions, tested = [kernel], set()
    numbers: list[Any] = []
    for function in functions:
        numbers += function.__code__.co_consts
        for groups in DTYPE_TEST.findall(inspect.getsource(function)):
            tested.add("".join(groups).replace("fp", "float").replace("bf16", "bfloat16"))
        for value in globals_used_by(function):
            numbers.append(value.value if type(value).__name__ == "constexpr" else value)
            called = (
                vars(value).get("fn") if type(value).__module__.startswith("triton.r") else None
            )
            if isinstance(called, FunctionType) and not called.__module__.startswith("triton."):
                functions += [called] * (called not in functions)
    return KernelSource(tuple(n for n in numbers if isinstance(n, float)), frozenset(tested))
