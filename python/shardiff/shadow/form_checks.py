"""Holds a kernel to its wide form, on the kernel's own real inputs.

A twin that comes from a form says nothing about the kernel. From equal inputs the two should be
about one rounding apart. docs/capture-format.md defines the sums by which the judge sees that.
"""

from __future__ import annotations

import math
from array import array
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor

from shardiff.compat import in_backward
from shardiff.shadow.operands import Operands, wide_dtype
from shardiff.tensors import as_real, has_values, is_float

SUMS = ("magnitudes", "squares", "errors", "rounding", "excess", "scatter")
GOLDEN = (math.sqrt(5) - 1) / 2
FEW_LINES = 16  # rows or columns. So few can share an error by chance

Widen = Callable[[Tensor], Tensor]
# Is told how to make an fp64 copy of a real input, and gives a result for each of the kernel's.
RunForm = Callable[[Widen], Sequence[Any]]


def exact_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to(wide_dtype(tensor.dtype), copy=True)


def rounded_copies(unit: float) -> Widen:
    """Moves each element by up to one rounding. It draws no random number."""
    offsets = count(1)

    def copy(tensor: Tensor) -> Tensor:
        positions = torch.arange(tensor.numel(), dtype=torch.float64, device=tensor.device)
        pattern = ((positions % 65521 + 257 * next(offsets)).square() * GOLDEN % 1) * 2 - 1
        return exact_copy(tensor).mul_(1 + unit * pattern.view(tensor.shape))

    return copy


def unit_of(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps / 2


def working_unit(inputs: Sequence[Tensor]) -> float:
    """Of the fewest bits that a kernel may compute with. None computes in fp8."""
    dtypes = [t.dtype for t in inputs if is_float(t) and t.itemsize > 1]
    devices = {t.device.type for t in inputs}
    dtypes += [
        torch.get_autocast_dtype(each) for each in devices if torch.is_autocast_enabled(each)
    ]
    return max(map(unit_of, dtypes), default=0)


def compared(real: Tensor, exact: Tensor, skips_zeros: bool) -> tuple[Tensor, Tensor, Tensor]:
    """As matrices: the real values, the exact ones, and those rounded. 0 where one is unknown."""
    three = [as_real(t).double() for t in (real.detach(), exact, exact.to(real.dtype))]
    is_known = three[0].isfinite() & three[2].isfinite() & ((three[1] != 0) | (not skips_zeros))
    width = three[0].shape[-1] if three[0].dim() else 1
    first, second, third = (t.where(is_known, 0).reshape(-1, width) for t in three)
    return first, second, third


def sums_of(real: Tensor, exact: Tensor, rounded: Tensor, unit: float) -> Tensor:
    """The excess is weighted by signs. By the values, a few large ones would decide it."""
    sizes, excess = exact.abs(), (real - rounded) * exact.sign()
    rest = excess - sizes * (excess.sum() / sizes.sum()).nan_to_num(0)
    # A row shares its norm or its softmax's sum, and a column its gain.
    scatters = [excess.square().sum()]
    for dim in (0, 1) if len(real) > 1 else (1,):
        lines = sizes.sum(dim)
        scatters.append(rest.sum(dim).square().sum())
        if len(lines) < FEW_LINES:
            scatters.append(lines.square().sum() * (unit / 3) ** 2)
    squares = (each.square().sum() for each in (exact, real - exact, rounded - exact))
    return torch.stack([sizes.sum(), *squares, excess.sum(), torch.stack(scatters).max()])


class FormChecks:
    def __init__(self, operands: Operands) -> None:
        self.observer, self.readback = operands.observer, operands.twins.readback

    def hold(
        self,
        kernel: str,
        inputs: Sequence[Tensor],
        results: Sequence[Any],
        run_form: RunForm,
        is_built_in: bool = False,
    ) -> Callable[[], None]:
        """Call what it returns once the readback's batch has ended, with the inputs unchanged.

        A built-in form has zeros where its kernel leaves memory unwritten.
        """
        working = working_unit(inputs)
        # Tensor cores cut bits off, in TF32 and as they add up fp8.
        truncates = any(is_float(t) and not t.is_cpu and t.itemsize in (1, 4) for t in inputs)
        working = max(working, unit_of(torch.float16) * truncates)
        stack, call, _ = self.observer.graph.here()
        place = {
            "stack": stack,
            "call": call,
            "backward": in_backward(),
            "step": self.observer.step,
        }
        held: dict[int, tuple[dict[str, Any], Tensor]] = {}
        for number, (real, exact) in enumerate(zip(results, run_form(exact_copy), strict=False)):
            if not isinstance(real, Tensor) or not isinstance(exact, Tensor):
                continue
            if is_float(real) and has_values(real) and 0 < real.numel() == exact.numel():
                unit = max(working, unit_of(real.dtype))
                entry = place | {"kernel": kernel, "result": number, "unit": unit}
                entry |= {"truncates": truncates, "conditioning": 0}
                exact = exact.detach().reshape(real.shape)
                sums = sums_of(*compared(real, exact, is_built_in), unit)
                self.readback.ask(sums.nan_to_num().view(torch.int64), partial(self.add, entry))
                held[number] = entry, exact

        def measure_conditioning() -> None:
            """How far rounding the inputs moves each result, and so a correct kernel."""
            is_far = any(e["errors"] > e["unit"] ** 2 * e["squares"] for e, _ in held.values())
            # A user's form may communicate, so every rank must call it equally often.
            if is_far or not is_built_in:
                moved = run_form(rounded_copies(working))
                for number, (entry, exact) in held.items():
                    change = as_real(moved[number].detach().reshape(exact.shape) - exact)
                    entry["conditioning"] = float(change.nan_to_num(0, 0, 0).square().sum())

        return measure_conditioning

    def add(self, entry: dict[str, Any], bits: list[int]) -> None:
        entry.update(zip(SUMS, array("d", array("q", bits).tobytes()), strict=True))
        self.observer.form_checks.append(entry)
