"""Notices two streams that use one tensor, or one block of memory, with no wait in between.

Any wait at all counts, for whatever stream or event, since C++ can chain them unseen. So does a
backward pass, in which autograd orders the streams. PyTorch's own use of streams is trusted.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple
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


class Access(NamedTuple):
    stream: Any
    span: Span
    node: int


class StreamWatch:
    def __init__(self, observer: Observer) -> None:
        self.observer = observer
        self.current = CurrentStreams()
        # The stream that each storage was allocated on, which alone gets its memory afterwards.
        self.owners: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
        self.note_wait()

    def note_wait(self) -> None:
        # Since the last wait: each storage's latest write and read, and the reads on another
        # stream than the owner, each with that owner.
        self.writes: WeakKeyDictionary[Any, Access] = WeakKeyDictionary()
        self.reads: WeakKeyDictionary[Any, Access] = WeakKeyDictionary()
        self.borrowed: list[tuple[Any, Access]] = []

    def note_switch(self, device_type: str, stream: Any, is_default: bool) -> None:
        if is_called_by_pytorch():
            self.note_wait()
            stream = PYTORCHS
        self.current.by_device[device_type] = None if is_default else stream

    def stream_of(self, tensor: Tensor) -> Any:
        streams = self.current.by_device
        return streams.get(tensor.device.type) if streams else None

    def note_written(self, tensor: Tensor, node: int) -> None:
        if not in_backward():
            access = Access(self.stream_of(tensor), Span.of(tensor), node)
            self.writes[tensor.untyped_storage()] = access

    def note_use(self, tensor: Tensor, writes: bool) -> None:
        if not has_values(tensor) or in_backward():
            return
        storage, stream = tensor.untyped_storage(), self.stream_of(tensor)
        other = (self.reads if writes else self.writes).get(storage)
        if other is not None and other.stream != stream and other.span.overlaps(tensor):
            self.observer.note_race(writes, "", other.node)
            self.note_wait()
        elif not writes:
            self.reads[storage] = Access(stream, Span.of(tensor), len(self.observer.graph))
            if self.owners.get(storage, stream) != stream:
                self.borrowed.append((self.owners[storage], self.reads[storage]))

    def note_new(self, tensor: Tensor) -> None:
        """A device's allocator hands a freed block out again at once, on its owner's stream."""
        if tensor.is_cpu or in_backward():
            return
        stream = self.owners[tensor.untyped_storage()] = self.stream_of(tensor)
        for owner, read in self.borrowed:
            if owner == stream and read.span.storage() is None:
                self.observer.note_race(True, "", read.node)
                return self.note_wait()

    def note_record_stream(self, tensor: Tensor) -> None:
        """The allocator then waits by itself."""
        storage = tensor.untyped_storage()
        self.owners.pop(storage, None)
        self.borrowed = [each for each in self.borrowed if each[1].span.storage() is not storage]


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
