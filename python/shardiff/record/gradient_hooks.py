"""Hooks that see the gradients of one call of a module, and add nothing to the autograd graph."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from shardiff.compat import autograd_number, base_of

Edge = tuple[Any, int]  # an autograd node or a leaf's id, and which of its inputs


def edge_of(tensor: Tensor) -> Edge:
    return (tensor.grad_fn, tensor.output_nr) if tensor.grad_fn else (id(tensor), 0)


def hook_output(output: Tensor, see: Callable[[Tensor], None], cleanup: ExitStack) -> None:
    """Calls `see` with the output's gradient, which may have another shape with the same order."""
    # An in-place activation bypasses the hooks of a view, but not those of its base.
    base = base_of(output)
    if (
        base is None
        or base.grad_fn is None
        or base.numel() != output.numel()
        or base.dtype != output.dtype
        or type(output) is not Tensor
        or not (base.is_contiguous() and output.is_contiguous())
    ):
        base = output
    hook = base.register_hook(lambda grad: None if grad is None else see(grad))  # type: ignore[no-untyped-call]
    cleanup.callback(hook.remove)


def operand_at(operands: dict[Edge, str], node: Any, position: int) -> str | None:
    if hasattr(node, "variable"):
        return operands.get((id(node.variable), 0))
    # Autocast shares one cast of a parameter among all its uses, so stop before that.
    if type(node).__name__ == "ToCopyBackward0" and (node, position) not in operands:
        leaf = getattr(node.next_functions[0][0], "variable", None)
        if isinstance(leaf, torch.nn.Parameter):
            return operands.get((id(leaf), 0))
    return operands.get((node, position))


def hook_operands(
    outputs: list[Tensor],
    operands: dict[Edge, str],
    first_node: int,
    see: Callable[[str, Tensor | None], None],
    cleanup: ExitStack,
) -> list[str]:
    """Calls `see` with each part of an operand's gradient that leaves this call.

    A hook on the operand itself would also see what its other uses contribute. Returns the
    operands' names, once for each part.
    """
    parts: list[str] = []
    pending: list[Any] = list({output.grad_fn for output in outputs} - {None})
    seen = set(pending)
    while pending:
        node = pending.pop()
        if autograd_number(node) < first_node:
            continue
        exits = {}
        for slot, (target, position) in enumerate(node.next_functions):
            name = operand_at(operands, target, position)
            if name:
                exits[slot] = name
            elif target is not None and target not in seen:
                seen.add(target)
                pending.append(target)

        def leave(gradients: Any, _incoming: Any, exits: dict[int, str] = exits) -> None:
            for slot, name in exits.items():
                see(name, gradients[slot])

        if exits:
            parts += exits.values()
            cleanup.callback(node.register_hook(leave).remove)
    return parts
