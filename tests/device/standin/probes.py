"""What a test can learn from the device, and ask of it."""

from collections import Counter
from contextlib import contextmanager

import torch

CALLS = Counter()  # of each kernel, such as "aten::add"
WAITS = Counter()  # of the host for the device, by what made it wait
RECORDED_STREAMS = []  # (dtype, shape, stream) for each record_stream
UNFINISHED = []  # what the device has been told to do, and does only when the host next waits
SHORTAGES = []


def wait(reason):
    WAITS[reason] += 1
    while UNFINISHED:
        UNFINISHED.pop(0)()


@contextmanager
def counting(counter):
    """Gives a Counter, which at the end of the `with` holds what was added inside it."""
    before, added = counter.copy(), Counter()
    yield added
    added.update(counter - before)


@contextmanager
def no_memory_for(kernel, dtype):
    """The kernel then cannot allocate a result of that dtype."""
    SHORTAGES.append((kernel, dtype))
    try:
        yield
    finally:
        SHORTAGES.pop()


def note_allocation(kernel, tensor):
    if (kernel, tensor.dtype) in SHORTAGES:
        raise torch.OutOfMemoryError(f"Out of memory. Tried to allocate {tensor.nbytes} bytes.")
