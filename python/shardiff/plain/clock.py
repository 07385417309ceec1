"""Finds the moments that a captured run and a plain run have in common.

A *region* is an outermost call of compiled code. The clock ticks as one ends, and as a backward
pass begins or ends. Hooks on modules or optimizers would change what is compiled, so it has none.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import Any, Protocol

import torch
from torch import Tensor

from shardiff.compat import ENGINE_FUNCTION, is_tracing, never_compile, on_compile
from shardiff.shadow.escapes import wrap_attribute


class Listener(Protocol):
    def enter_region(self) -> None: ...
    def leave_region(self, function: Any, arguments: Any, result: Any) -> None: ...
    def before_backward(self, roots: list[Tensor], is_nested: bool, hooks: ExitStack) -> None: ...
    def after_backward(self) -> None: ...


class Clock:
    def __init__(self, is_eager: bool) -> None:
        self.now, self.is_eager = 0, is_eager
        self.is_in_region = self.is_in_backward = False
        self.thread = threading.get_ident()

    def watch(self, listener: Listener, cleanup: ExitStack) -> None:
        self.listener = listener
        cleanup.enter_context(on_compile(self.as_region))
        # The script may call backward() from compiled code, which would then compile this too.
        wrap_attribute(cleanup, torch.autograd, ENGINE_FUNCTION, self.run_backward)
        patched = getattr(torch.autograd, ENGINE_FUNCTION)
        setattr(torch.autograd, ENGINE_FUNCTION, torch.compiler.disable(patched))  # type: ignore[no-untyped-call]

    def as_region(self, function: Any, compiled: Callable[..., Any]) -> Callable[..., Any]:
        # Even if it compiles nothing, Dynamo switches off a dispatch mode that was entered inside.
        run = function if self.is_eager else compiled

        @wraps(compiled)
        def region(*args: Any, **kwargs: Any) -> Any:
            if self.is_in_backward or threading.get_ident() != self.thread:
                return compiled(*args, **kwargs)
            if self.is_in_region:
                return run(*args, **kwargs)
            self.listener.enter_region()
            self.is_in_region = True
            try:
                result = run(*args, **kwargs)
            finally:
                self.is_in_region = False
            self.now += 1
            self.listener.leave_region(function, (args, kwargs), result)
            return result

        never_compile(region)
        return region

    def run_backward(self, original: Any, roots: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Reentrant checkpointing runs one inside another."""
        if is_tracing():
            return original(roots, *args, **kwargs)
        is_nested, self.is_in_backward = self.is_in_backward, True
        try:
            self.now += not is_nested
            with ExitStack() as hooks:
                tensors = [root for root in roots if isinstance(root, Tensor)]
                self.listener.before_backward(tensors, is_nested, hooks)
                result = original(roots, *args, **kwargs)
        finally:
            self.is_in_backward = is_nested
        if not is_nested:
            self.now += 1
            self.listener.after_backward()
        return result
