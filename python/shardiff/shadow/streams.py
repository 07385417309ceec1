"""Notices a tensor that is written on one stream and read on another, with no wait in between.

Any wait at all counts, for whatever stream or event, since C++ can chain them unseen. So does a
backward pass, in which autograd orders the streams. PyTorch's own use of streams is trusted.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from shardiff.compat import in_backward
from shardiff.record.observer import Observer
from shardiff.shadow.escapes import wrap_attribute
from shardiff.shadow.races import Span
from shardiff.tensors import has_values

WAITS = {
    "Stream": ("wait_stream", "wait_event", "synchronize", "query"),
    "Event": ("wait", "synchronize", "query"),
}
PYTORCHS = "a stream that PyTorch chose"


class CurrentStreams(threading.local):
    def __init__(self) -> None:
        self.by_device: dict[str, Any] = {}  # None for the default stream


def is_called_by_pytorch() -> bool:
    """Looks past the stream's own context manager, and past the patches."""
    frame: Any = sys._getframe()
    skipped = ("shardiff.", "torch.cuda", "torch.cpu", "contextlib")
    while frame is not None and str(frame.f_globals.get("__name__")).startswith(skipped):
        frame = frame.f_back
    return frame is None or str(frame.f_globals.get("__name__")).startswith("torch.")


class StreamWatch:
    def __init__(self, observer: Observer) -> None:
        self.observer = observer
        self.current = CurrentStreams()
        # Since the last wait, each storage's latest write: its stream, its bytes and its node.
        self.writes: WeakKeyDictionary[Any, tuple[Any, Span, int]] = WeakKeyDictionary()

    def note_wait(self) -> None:
        self.writes = WeakKeyDictionary()

    def note_switch(self, device_type: str, stream: Any, is_default: bool) -> None:
        if is_called_by_pytorch():
            self.note_wait()
            stream = PYTORCHS
        self.current.by_device[device_type] = None if is_default else stream

    def stream_of(self, tensor: Tensor) -> Any:
        streams = self.current.by_device
        return streams.get(tensor.device.type) if streams else None

    def note_write(self, tensor: Tensor, node: int) -> None:
        if not in_backward():
            self.writes[tensor.untyped_storage()] = self.stream_of(tensor), Span.of(tensor), node

    def note_read(self, tensor: Tensor) -> None:
        if not self.current.by_device or not has_values(tensor) or in_backward():
            return
        write = self.writes.get(tensor.untyped_storage())
        if write is not None and write[0] != self.stream_of(tensor) and write[1].overlaps(tensor):
            self.observer.note_race(False, "", write[2])
            self.note_wait()


def watch_streams(
    watch: StreamWatch, note_device_wait: Callable[[], None], cleanup: ExitStack
) -> None:
    """A CPU's streams do nothing, but code that is written for any device uses them alike."""
    wrap, cpu_default = partial(wrap_attribute, cleanup), torch.cpu.current_stream()

    def wait(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        watch.note_wait()
        return original(*args, **kwargs)

    def wait_for_device(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        note_device_wait()
        return wait(original, *args, **kwargs)

    def switch_cuda(original: Any, stream: Any) -> None:
        original(stream)
        if stream is not None:
            watch.note_switch("cuda", stream, stream == torch.cuda.default_stream(stream.device))

    def switch_cpu(original: Any, /, *args: Any) -> None:
        original(*args)
        stream = torch.cpu.current_stream()
        watch.note_switch("cpu", stream, stream is cpu_default)

    for device in (torch.cuda, torch.cpu):
        for kind, methods in WAITS.items():
            for name in filter(partial(hasattr, getattr(device, kind)), methods):
                wrap(getattr(device, kind), name, wait)
    for device in (torch.cuda, torch.cpu, torch.accelerator):
        wrap(device, "synchronize", wait_for_device)
    wrap(torch.cuda, "set_stream", switch_cuda)
    for name in ("__enter__", "__exit__"):
        wrap(torch.cpu.StreamContext, name, switch_cpu)
