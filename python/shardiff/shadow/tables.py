"""Tables that a model computed and rounded before the capture, as it does for rotary embeddings.

Their exact values are gone. But sines and cosines show their frequencies far more finely than any
one of them is rounded, and any number that rounds to a real value is a fair twin for it.
"""

from __future__ import annotations

import math
from array import array

import torch
from torch import Tensor

from shardiff.compat import base_of
from shardiff.format.schema import Sources
from shardiff.record.observer import Observer
from shardiff.shadow.checksums import storage_as
from shardiff.shadow.twins import NOTHING, Memory, Twins, covers_storage
from shardiff.tensors import dtype_name

LARGEST_TABLE = 1 << 25  # elements: 262,144 positions of 128 features
FEWEST_POSITIONS = 8
FITTED_POSITIONS = 1024  # at the start, and as many spread over the rest
# An angle is a position times a frequency, so fp32 rounds it by far more than it does a sine.
FP32_TABLE = 256 * 2.0**-24


def waves(positions: Tensor, frequencies: Tensor, is_sine: Tensor) -> tuple[Tensor, Tensor]:
    """For each position and column: the value, and its slope on the column's frequency."""
    angles = positions[:, None] * frequencies - is_sine * (math.pi / 2)
    return angles.cos(), -positions[:, None] * angles.sin()


def fitted_frequencies(positions: Tensor, values: Tensor, is_sine: Tensor) -> tuple[Tensor, Tensor]:
    """With the amplitude, which YaRN makes other than 1.

    The first radian gives a frequency roughly. Gauss-Newton steps then take in more and more of
    the table, so that no whole turn is lost.
    """
    amplitude = values.abs().max()
    unit = (values / amplitude).clamp(-1, 1)
    angles = torch.where(is_sine, unit.asin(), unit.acos())
    is_far = angles > 0.4
    is_far[-1] = True
    first = is_far.int().argmax(0)
    frequencies = angles.gather(0, first[None])[0] / positions[first]
    # Values near zero are rounded more finely.
    weights = 1 / (values.square() + 1e-3)
    for reach in range(1, round(math.log2(positions[-1])) + 5):
        fit, slopes = waves(positions, frequencies, is_sine)
        near = weights * (positions[:, None] * frequencies <= 2**reach)
        change = (near * slopes * (values / amplitude - fit)).sum(0) / (near * slopes**2).sum(0)
        frequencies = frequencies + change.nan_to_num(0, 0, 0)
        if amplitude != 1:
            amplitude = (near * fit * values).sum() / (near * fit * fit).sum()
    return frequencies, amplitude


def fitted_twin(table: Tensor, dim: int) -> tuple[Tensor, float] | None:
    """If each line along that dimension is a sine or a cosine of the positions 0, 1, 2 and on.

    Also gives its error, in roundings. That was measured for 32 to 131,072 positions.
    """
    lines = table.movedim(dim, 0)
    start = lines[0].reshape(-1)
    is_sine = start == 0
    if len(lines) < FEWEST_POSITIONS or not (is_sine | (start == start.max())).all():
        return None
    values = lines.reshape(len(lines), -1).double()
    every = torch.arange(len(values), device=table.device)
    sample = every[(every < FITTED_POSITIONS) | (every % (len(every) // FITTED_POSITIONS + 1) == 0)]
    frequencies, amplitude = fitted_frequencies(sample.double(), values[sample], is_sine)
    half_unit = torch.finfo(table.dtype).eps / 2
    options = [frequencies]
    if 2 * is_sine.sum() == len(is_sine):  # a slow cosine is 1 throughout, but its sine is not 0
        options.insert(0, frequencies.masked_scatter(~is_sine, frequencies[is_sine]))
    for each in options:
        fit = amplitude * waves(every.double(), each, is_sine)[0]
        if ((fit - values)[:FITTED_POSITIONS].abs() <= 2 * half_unit * amplitude).all():
            reach = half_unit * 2 ** values.abs().log2().floor()
            twin = fit.clamp(values - reach, values + reach).view(lines.shape).movedim(0, dim)
            return twin, (0.25 if is_sine.any() and amplitude == 1 else 2) / math.sqrt(len(values))
    return None


def note_table(tensor: Tensor, memory: Memory, twins: Twins, observer: Observer) -> Sources:
    """Call as the model first reads it. While training, ranks may each hold a part of it."""
    dtype = tensor.dtype.to_real()
    if dtype.itemsize not in (2, 4) or not 1 < memory.size // dtype.itemsize <= LARGEST_TABLE:
        return NOTHING
    what = "a table that was rounded before the capture"
    values = storage_as(tensor, dtype, 0, memory.size)
    event = observer.new_event("table", what, dtype_name(dtype), len(values))
    event.rounding = max(torch.finfo(dtype).eps / 2, FP32_TABLE)
    whole = tensor if (base := base_of(tensor)) is None else base
    may_fit = dtype.itemsize == 2 and whole.dtype == dtype and not torch.is_grad_enabled()
    for dim in range(whole.dim() if may_fit and covers_storage(whole) else 0):
        if (fitted := fitted_twin(whole, dim)) is not None:
            twins.adopt(whole, memory, fitted[0], is_fresh=False)
            event.what = "a table of sines that was rounded before the capture"
            event.rounding = max(event.rounding * fitted[1], FP32_TABLE)
            break
    wide = values.double().nan_to_num_(0, 0, 0)
    # A mask, or a table of small whole numbers, has lost nothing.
    sums = torch.stack([wide.sum(), wide.dot(wide)]) * (wide * 256 % 1 > 0).any()

    def receive(bits: list[int]) -> None:
        event.value, event.squares = array("d", array("q", bits).tobytes())

    twins.readback.ask(sums.nan_to_num(0, 0, 0).view(torch.int64), receive)
    return frozenset([event.node])
