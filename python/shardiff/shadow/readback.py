"""Brings numbers from a device to the host, with one wait for all that an operator needs."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

Receiver = Callable[[list[int]], None]


class Readback(threading.local):
    def __init__(self) -> None:
        self.queue: list[tuple[Tensor, Receiver]] | None = None

    def ask(self, numbers: Tensor, receive: Receiver) -> None:
        """`numbers` is a vector of int64. On a CPU, or outside a batch, it is received at once."""
        if self.queue is None or numbers.is_cpu:
            receive(numbers.tolist())
        else:
            self.queue.append((numbers, receive))

    @contextmanager
    def batch(self) -> Iterator[None]:
        """At its end, all that was asked for is received, in order."""
        if self.queue is not None:
            yield
            return
        queue = self.queue = []
        try:
            yield
        finally:
            self.queue = None
        for device in dict.fromkeys(numbers.device for numbers, _ in queue):
            asked = [each for each in queue if each[0].device == device]
            received, first = torch.cat([numbers for numbers, _ in asked]).tolist(), 0
            for numbers, receive in asked:
                receive(received[first : first + len(numbers)])
                first += len(numbers)
