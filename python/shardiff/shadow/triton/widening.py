"""Makes an fp64 copy of a kernel. This file has all that shardiff uses of Triton's internals.

The interpreter and the compiler both build each operation through TritonSemantic. Widening the
types there covers nested functions and dtypes that are arguments, and rewrites no source.
"""

from __future__ import annotations

import copy
import inspect
import re
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from tempfile import TemporaryDirectory
from typing import Any

from shardiff.compat import tree_map
from shardiff.shadow.escapes import wrap_attribute

NARROW_NAME = re.compile(r"fp8\w*|fp16|bf16|fp32")
NARROW_IN_IR = re.compile(r"[x<: ](f32|bf16|f16|f8\w+)\b")
ASSEMBLY_IN_IR = re.compile(r"elementwise_inline_asm.*f64")
PHILOX_IN_IR = "tt.mulhiui"  # nothing but Triton's generator needs a product's upper half


class NoWideCopy(Exception):
    """Its text says why, and follows "the kernel"."""


def reason_for(error: BaseException) -> str:
    """Triton wraps an error once for each function around it, with that function's source."""
    while not isinstance(error, NoWideCopy) and error.__cause__ is not None:
        error = error.__cause__
    if isinstance(error, NoWideCopy):
        return str(error)
    text = getattr(error, "error_message", None) or str(error).strip() or type(error).__name__
    return f"does not compile in fp64: {text.splitlines()[-1][:120]}"


@contextmanager
def wide_types() -> Iterator[None]:
    """In this thread only, since the user's own kernels may be compiling in others."""
    tl, thread = import_module("triton.language"), threading.get_ident()
    semantic = import_module("triton.language.semantic").TritonSemantic

    def wide(dtype: Any) -> Any:
        dtype = getattr(dtype, "value", dtype)
        return tl.float64 if isinstance(dtype, tl.dtype) and dtype.scalar.is_floating() else dtype

    def cast(original: Any, self: Any, tensor: Any, to: Any, *_: Any, **__: Any) -> Any:
        # A table of addresses leads to the real tensors, which would then be written twice.
        if to.scalar.is_ptr() and to.scalar != tensor.type.scalar:
            raise NoWideCopy("makes a pointer from an integer, or from one to another type")
        return original(self, tensor, wide(to))

    def constant(original: Any, self: Any, value: Any, dtype: Any) -> Any:
        return original(self, value, wide(dtype))

    def dot(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        named = inspect.signature(original).bind(*args, **kwargs).arguments
        return original(
            **named | {"input_precision": "ieee", "out_dtype": wide(named["out_dtype"])}
        )

    def make_tensor(original: Any, self: Any, handle: Any, type: Any) -> None:
        if NARROW_NAME.fullmatch(str(type.scalar)):
            raise NoWideCopy(f"still has {type.scalar} in its fp64 copy, as from assembly or bits")
        original(self, handle, type)

    with ExitStack() as cleanup:

        def wrap(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
            def in_this_thread(original: Any, /, *args: Any, **kwargs: Any) -> Any:
                if threading.get_ident() == thread:
                    return replacement(original, *args, **kwargs)
                return original(*args, **kwargs)

            wrap_attribute(cleanup, owner, name, in_this_thread)

        wrap(semantic, "cast", cast)
        wrap(semantic, "scalar_constant", constant)
        wrap(semantic, "dot", dot)
        wrap(tl.tensor, "__init__", make_tensor)
        if hasattr(semantic, "to_tensor_type"):
            wrap(semantic, "to_tensor_type", lambda original, *args: wide(original(*args)))
        yield


def launchers() -> list[type]:
    """The classes whose run() launches a kernel. Autotuning and heuristics end in one of them."""
    found = [import_module("triton.runtime.jit").JITFunction]
    interpreter = sys.modules.get("triton.runtime.interpreter")
    found += [interpreter.InterpretedFunction] if interpreter else []
    return [each for each in found if hasattr(each, "run")]  # an old interpreter has none


def autotuner() -> tuple[type, str]:
    """With its method that times one configuration."""
    return import_module("triton.runtime.autotuner").Autotuner, "_bench"


class WideKernel:
    """It shares no compilation with the user's kernel, in memory or on disk."""

    def __init__(self, kernel: Any) -> None:
        if not hasattr(import_module("triton.language.semantic"), "TritonSemantic"):
            raise NoWideCopy("needs Triton 3.4 or later for an fp64 copy")
        self.kernel = copy.copy(kernel)
        self.kernel.pre_run_hooks = []
        self.is_compiled = hasattr(kernel, "create_binder")
        self.failures: dict[str, str] = {}
        self.draws = False  # whether its latest launch had Triton's generator in it
        if self.is_compiled:
            self.kernel.hash = kernel.cache_key + "-fp64"
            self.kernel.device_caches = defaultdict(self.create_binder)

    def launch(self, run: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self.draws = False
        if self.is_compiled:
            self.draws = PHILOX_IN_IR in run(self.kernel, *args, **kwargs).asm["ttir"]
            return
        builder = sys.modules["triton.runtime.interpreter"].interpreter_builder
        with wide_types(), ExitStack() as cleanup:
            wrap_attribute(cleanup, builder, "create_umulhi", self.note_draw)
            run(self.kernel, *args, **kwargs)

    def note_draw(self, original: Any, /, *args: Any) -> Any:
        self.draws = True
        return original(*args)

    def create_binder(self) -> tuple[Any, ...]:
        *rest, bind = self.kernel.create_binder()
        self.compile_as_it_is, self.kernel.compile = self.kernel.compile, self.compile

        def wide_name(name: Any) -> Any:
            return NARROW_NAME.sub("fp64", name) if isinstance(name, str) else name

        def bind_wide(*args: Any, **kwargs: Any) -> Any:
            """Triton would pass a Python float as fp32."""
            bound, types, options = bind(*args, **kwargs)
            return bound, [(tree_map(wide_name, each[0]), *each[1:]) for each in types], options

        return *rest, bind_wide

    def compile(self, source: Any, options: dict[str, Any], **rest: Any) -> Any:
        key = f"{source.hash()} {options}"
        if key not in self.failures:
            cache = import_module("triton").knobs.cache
            try:
                with wide_types(), TemporaryDirectory() as folder, cache.scope():
                    cache.dir = folder
                    return self.compile_to_fit(source, options, rest)
            except Exception as error:  # Triton raises many kinds
                self.failures[key] = reason_for(error)
        raise NoWideCopy(self.failures[key])

    def compile_to_fit(self, source: Any, options: dict[str, Any], rest: dict[str, Any]) -> Any:
        """Tiles are four times as large in fp64, and each stage of a pipeline has its own."""
        for stages in dict.fromkeys([options["num_stages"], 1]):
            made = self.compile_as_it_is(source, options=options | {"num_stages": stages}, **rest)
            if narrow := NARROW_IN_IR.search(made.asm["ttir"]):
                raise NoWideCopy(f"still has {narrow[1]} in its fp64 copy")
            if ASSEMBLY_IN_IR.search(made.asm["ttir"]):
                raise NoWideCopy("has inline assembly, which cannot be widened")
            try:
                made._init_handles()
                return made
            except import_module("triton.runtime.errors").OutOfResources as error:
                lack = f"needs too much {error.name} in fp64: {error.required} of {error.limit}"
        raise NoWideCopy(lack)
