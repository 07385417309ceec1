"""Patches for the ways in which Python code gets around the dispatcher."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any, Protocol
from unittest.mock import patch

import torch
from torch import Tensor

from shardiff.compat import Future, is_mode_on, list_device_constructors, mode_in_this_thread


class Listener(Protocol):
    def make_literal(self, make: Callable[[], Tensor], data: Any) -> Tensor: ...
    def note_export(self, tensor: Tensor) -> None: ...
    def note_pointer(self, tensor: Tensor) -> None: ...
    def note_resize(self, storage: torch.UntypedStorage) -> None: ...
    def python_values(self, tensor: Tensor) -> Tensor: ...


def under(mode: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    """Modes belong to a thread, so callbacks and new threads would run without this one."""

    def call(*args: Any) -> Any:
        with nullcontext() if is_mode_on(mode) else mode_in_this_thread(mode):
            return function(*args)

    return call


def wrap_attribute(
    cleanup: ExitStack, owner: Any, name: str, replacement: Callable[..., Any]
) -> None:
    """`replacement` is called with the original, and then with the arguments."""
    original = getattr(owner, name)

    def patched(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    # Lightning builds a DataLoader again from the signature of its __init__.
    patched.__name__, vars(patched)["__wrapped__"] = name, original
    cleanup.enter_context(patch.object(owner, name, patched))


def patch_escapes(mode: Any, listener: Listener, cleanup: ExitStack) -> None:
    wrap = partial(wrap_attribute, cleanup)
    # `with torch.device(...)` lists the functions that it applies to once, at its first use.
    list_device_constructors()

    def with_callback(original: Any, future: Any, callback: Callable[..., Any]) -> Any:
        return original(future, under(mode, callback))

    def start(original: Any, thread: threading.Thread) -> None:
        thread.run = under(mode, thread.run)  # type: ignore[method-assign]
        original(thread)

    def literal(position: int) -> Callable[..., Any]:
        def make(original: Any, *args: Any, **kwargs: Any) -> Any:
            data = args[position] if len(args) > position else kwargs.get("data")
            return listener.make_literal(lambda: original(*args, **kwargs), data)

        return make

    def export(original: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        listener.note_export(tensor)
        return original(tensor, *args, **kwargs)

    def give_pointer(original: Any, tensor: Tensor) -> Any:
        listener.note_pointer(tensor)
        return original(tensor)

    def resize(original: Any, storage: torch.UntypedStorage, size: int) -> Any:
        if size == 0 or storage.nbytes() == 0:
            listener.note_resize(storage)
        return original(storage, size)

    wrap(Future, "then", with_callback)
    wrap(Future, "add_done_callback", with_callback)
    wrap(threading.Thread, "start", start)
    wrap(torch, "tensor", literal(0))
    wrap(torch, "as_tensor", literal(0))
    wrap(Tensor, "new_tensor", literal(1))
    wrap(Tensor, "tolist", lambda original, tensor: original(listener.python_values(tensor)))
    for name in ("numpy", "__reduce_ex__", "__dlpack__"):
        wrap(Tensor, name, export)
    wrap(Tensor, "data_ptr", give_pointer)
    wrap(torch.UntypedStorage, "resize_", resize)
