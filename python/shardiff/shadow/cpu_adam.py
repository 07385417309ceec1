"""DeepSpeed's CPU Adam, a compiled kernel that the dispatcher does not see."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shardiff.compat import unobserved
from shardiff.frameworks.deepspeed import is_cpu_adam
from shardiff.record.rules import Route
from shardiff.shadow.form_checks import FormChecks, Widen, exact_copy
from shardiff.shadow.operators import Operator
from shardiff.shadow.repeat import Repeater
from shardiff.shadow.wide_forms import NoWideForm

ADAM_TENSORS = ("parameter", "gradient", "exp_avg", "exp_avg_sq", "copy")
ADAM = Operator(
    "deepspeed::cpu_adam",
    Route.REPEAT,
    ADAM_TENSORS,
    frozenset(ADAM_TENSORS) - {"gradient"},
    frozenset(),
    False,
    False,
)
CHECKED_ELEMENTS = 4096
# The kernel takes its settings in fp32, in which 1 - 0.999 is off by 1e-5 of itself.
ADAM_SLACK = 1e-3


@dataclass
class AdamFormula:
    step: int
    rate: float
    beta1: float
    beta2: float
    eps: float
    decay: float
    corrects_bias: bool
    is_decoupled: bool
    factor: float  # on the gradient

    def apply(self, p: Tensor, gradient: Tensor, mean: Tensor, square: Tensor) -> None:
        gradient = gradient * self.factor
        if self.is_decoupled:
            p.mul_(1 - self.rate * self.decay)
        else:
            gradient += self.decay * p
        mean.lerp_(gradient, 1 - self.beta1)
        square.mul_(self.beta2).addcmul_(gradient, gradient, value=1 - self.beta2)
        first, second = (
            1 - beta**self.step if self.corrects_bias else 1 for beta in (self.beta1, self.beta2)
        )
        p.addcdiv_(mean, square.sqrt() / math.sqrt(second) + self.eps, value=-self.rate / first)


class AdamStep:
    """Is called with the real tensors, and then with their twins."""

    def __init__(
        self, kernel: Callable[..., Any], formula: AdamFormula, checks: FormChecks
    ) -> None:
        self.kernel, self.formula, self.checks = kernel, formula, checks
        self.follows_formula: bool | None = None

    def __call__(self, *tensors: Tensor) -> None:
        if self.follows_formula is None:
            return self.run_kernel(*tensors)
        if not self.follows_formula:  # twins must not vouch for what the kernel did not do
            raise NoWideForm
        self.formula.apply(*tensors[:4])
        for copy in tensors[4:]:
            copy.copy_(tensors[0].view_as(copy))

    def run_kernel(self, *tensors: Tensor) -> None:
        def sample(tensor: Tensor) -> Tensor:
            flat = tensor.reshape(-1)
            return flat[:: len(flat) // CHECKED_ELEMENTS + 1].clone()

        def change_by_formula(widen: Widen) -> list[Tensor]:
            wide = list(map(widen, inputs))
            self.formula.apply(*wide)
            return [wide[0] - before]

        inputs = [sample(tensor) for tensor in tensors[:4]]
        before = exact_copy(inputs[0])
        self.kernel(*tensors)
        change, (expected,) = sample(tensors[0]) - before, change_by_formula(exact_copy)
        rounding = 2 * torch.finfo(tensors[0].dtype).eps * before.norm()
        self.follows_formula = bool(
            (change - expected).norm() <= ADAM_SLACK * expected.norm() + rounding
        )
        if self.follows_formula:
            self.checks.hold(ADAM.name, inputs, [change], change_by_formula)()


class AdamLibrary:
    """Stands in for the compiled module, and repeats its updates on the twins."""

    def __init__(self, optimizer: Any, repeater: Repeater) -> None:
        self.library, self.is_decoupled = optimizer.ds_opt_adam, bool(optimizer.adam_w_mode)
        self.repeater = repeater

    def __getattr__(self, name: str) -> Any:
        function = getattr(self.library, name)
        is_update = name in ("adam_update", "adam_update_scaled", "adam_update_scaled_copy")
        return partial(self.update, function) if is_update else function

    def update(self, function: Callable[..., Any], *args: Any) -> None:
        settings, tensors, factor, copy = args[:8], args[8:12], args[12:13], args[13:]
        formula = AdamFormula(*settings[1:], self.is_decoupled, factor[0] if factor else 1)  # type: ignore[call-arg]
        step = AdamStep(lambda *_: function(*args), formula, self.repeater.form_checks)
        with unobserved():
            self.repeater.repeat(step, ADAM, (*tensors, *copy), {})


def watch_cpu_adam(repeater: Repeater, cleanup: ExitStack) -> None:
    def before_step(optimizer: Any, _args: Any, _kwargs: Any) -> None:
        if is_cpu_adam(optimizer) and not isinstance(optimizer.ds_opt_adam, AdamLibrary):
            library = AdamLibrary(optimizer, repeater)
            cleanup.enter_context(patch.object(optimizer, "ds_opt_adam", library))

    cleanup.callback(register_optimizer_step_pre_hook(before_step).remove)
