"""fp64 forms of kernels that take no fp64, and the way to register more."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from types import BuiltinFunctionType, FunctionType
from typing import Any, TypeVar

import torch
from torch import Tensor

from shardiff.compat import qualified_name, schema_of

Function = TypeVar("Function", bound=Callable[..., Any])


class NoWideForm(Exception):
    """This use of a kernel has no fp64 form, so its twin is lost."""


@dataclass(frozen=True)
class WideForm:
    function: Callable[..., Any]
    is_built_in: bool = True  # it takes its arguments by name
    is_held: bool = True  # False if it only calls PyTorch's own fp64 kernel
    is_positional: bool = False  # built in, for a kernel whose arguments' names are not known
    caches: tuple[int, ...] = ()  # the places of the arguments that it only indexes
    packs_caches: bool = False  # its kernel writes them in a layout of its own
    attentions: Callable[..., Any] | None = None  # gives each Attention, with its rows

    def call(self, func: Any, wide: dict[str, Any]) -> Any:
        """Every argument of the schema is given, with its default where the caller left it out."""
        arguments = schema_of(func).arguments
        named = {a.name: wide.get(a.name, a.default_value) for a in arguments}
        if self.is_positional:
            try:
                return self.function(*named.values())
            except (TypeError, ValueError, AttributeError, IndexError) as error:
                raise NoWideForm from error  # another version's kernel takes other arguments
        if self.is_built_in:
            return self.function(**named)
        keywords = {a.name: named[a.name] for a in arguments if a.kwarg_only}
        return self.function(*(named[a.name] for a in arguments if not a.kwarg_only), **keywords)


WIDE_FORMS: dict[str, WideForm] = {}  # by an operator's name
FUNCTION_FORMS: dict[Any, Callable[..., Any]] = {}  # by an autograd.Function or a plain function


def register(*names: str, **kind: Any) -> Callable[[Function], Function]:
    def add(function: Function) -> Function:
        WIDE_FORMS.update(dict.fromkeys(names, WideForm(function, **kind)))
        return function

    return add


def wide_form(kernel: Any) -> Callable[[Function], Function]:
    """Registers the decorated function as what a kernel computes. Do so before the capture begins.

    `kernel` is an autograd.Function, a plain function, a custom_op, an entry of torch.ops, or a
    name such as "mylib::swiglu". The form gets the kernel's arguments, with fp64 tensors for
    floating-point ones. It returns the same tensors, and writes in place what the kernel writes.
    A Function's backward pass is held to the form's derivative.
    """

    def add(form: Function) -> Function:
        FUNCTION_FORMS[kernel] = form
        return form

    name = qualified_name(kernel)
    if isinstance(name, str) and "::" in name:
        return register(name, is_built_in=False)
    is_function = isinstance(kernel, type) and issubclass(kernel, torch.autograd.Function)
    if is_function or isinstance(kernel, (FunctionType, BuiltinFunctionType)):
        return add
    raise ValueError(
        "wide_form takes an autograd.Function, a plain function, an operator, or an operator's "
        f"name as 'library::name', not {kernel!r}"
    )


@register("aten::_amp_foreach_non_finite_check_and_unscale_", is_held=False)
def unscale(self: list[Tensor], inv_scale: Tensor, **_: Any) -> None:
    for gradient in self:
        gradient.mul_(inv_scale.reshape(()))


@register("aten::_cudnn_ctc_loss")
def ctc_loss(
    log_probs: Tensor, blank: int, zero_infinity: bool, **named: Any
) -> tuple[Tensor, Tensor]:
    """cuDNN's takes only fp32, and returns the gradient beside the losses."""
    given = log_probs, named["targets"], named["input_lengths"], named["target_lengths"]
    losses, alphas = torch.ops.aten._ctc_loss(*given, blank, zero_infinity)
    backward = torch.ops.aten._ctc_loss_backward
    return losses, backward(torch.ones_like(losses), *given, losses, alphas, blank, zero_infinity)


@register("aten::_softmax", is_held=False)
def softmax(self: Tensor, dim: int, out: Tensor | None = None, **_: Any) -> Tensor:
    """With half_to_float, the kernel takes nothing but fp16."""
    result = torch.softmax(self, dim)
    return result if out is None else out.copy_(result)


@register("aten::_log_softmax", is_held=False)
def log_softmax(self: Tensor, dim: int, out: Tensor | None = None, **_: Any) -> Tensor:
    result = torch.log_softmax(self, dim)
    return result if out is None else out.copy_(result)
