"""Large twins wait on the host while they are not in use, and the largest are worked in pieces."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Protocol
from weakref import ref

import torch
from torch import Tensor

from shardiff.compat import is_only_tensor_on_its_storage
from shardiff.tensors import is_float, tensors_in

RESIDENT_BYTES = 2 << 30  # of large twins on a device, beside those of the running operator
LARGE_SHARE = 1 / 256  # of that. A smaller twin always stays
ROW_BY_ROW = ("aten::_to_copy", "aten::_log_softmax", "aten::_log_softmax_backward_data")
ON_THE_HOST = ("aten::nll_loss_forward", "aten::nll_loss_backward")  # which touch few elements


class HasTwin(Protocol):
    twin: Tensor | None


class Parking:
    def __init__(self) -> None:
        self.resident: OrderedDict[int, ref[HasTwin]] = OrderedDict()  # the latest used last

    def use(self, memory: HasTwin, device: torch.device) -> None:
        """Puts the twin on its tensor's device."""
        twin = memory.twin
        if twin is None or device.type == "cpu":
            return
        if twin.nbytes < RESIDENT_BYTES * LARGE_SHARE and twin.device == device:
            return
        self.resident.pop(id(memory), None)
        self.make_room(twin.nbytes)
        with torch.inference_mode(False):
            # A view would keep its base, and so seem to be in use.
            memory.twin = twin.new_empty(0, device=device).set_(twin.to(device).untyped_storage())
        self.resident[id(memory)] = ref(memory)

    def make_room(self, wanted: int) -> None:
        live = [(key, each()) for key, each in self.resident.items()]
        total = wanted + sum(m.twin.nbytes for _, m in live if m is not None and m.twin is not None)
        for key, memory in live:
            if memory is None or memory.twin is None:
                del self.resident[key]
            elif total > RESIDENT_BYTES and is_only_tensor_on_its_storage(memory.twin):
                total -= memory.twin.nbytes
                with torch.inference_mode(False):
                    memory.twin = memory.twin.cpu()
                del self.resident[key]


def is_oversized(tensor: Tensor) -> bool:
    return not tensor.is_cpu and is_float(tensor) and 8 * tensor.numel() > 2 * RESIDENT_BYTES


def goes_by_rows(name: str, named: dict[str, Any]) -> bool:
    """Whether it is one of the operators between huge logits and their loss."""
    if name in ON_THE_HOST:
        return is_oversized(named["self"]) and named["self"].is_contiguous()
    if name not in ROW_BY_ROW:
        return False
    given = tensors_in(list(named.values()))
    first = given[0]
    return (
        all(is_oversized(each) and each.is_contiguous() and each.dim() > 1 for each in given)
        and named.get("dim", -1) in (-1, first.dim() - 1)
        and named.get("device") in (None, first.device)
        and (named.get("dtype") or first.dtype).is_floating_point
    )


def on_host(tensor: Tensor) -> Tensor:
    return tensor.cpu().double() if is_float(tensor) else tensor.cpu()


def run_by_rows(
    name: str, run: Callable[[dict[str, Any]], Tensor], wide: dict[str, Any], device: Any
) -> Tensor:
    """The tensors in `wide` may be anywhere, and in any dtype. The result is on the host."""
    if name in ON_THE_HOST:
        return run({k: on_host(v) if isinstance(v, Tensor) else v for k, v in wide.items()})
    given = {k: v.reshape(-1, v.shape[-1]) for k, v in wide.items() if isinstance(v, Tensor)}
    shape = tensors_in(list(wide.values()))[0].shape
    result = torch.empty(shape, dtype=torch.float64, device="cpu")
    rows, last = result.view(-1, shape[-1]), {"dim": 1} if "dim" in wide else {}
    step = max(1, RESIDENT_BYTES // 8 // 8 // shape[-1])
    for first in range(0, len(rows), step):
        part = {k: v[first : first + step].to(device, torch.float64) for k, v in given.items()}
        rows[first : first + step] = run(wide | part | last)
    return result


def foreach_pieces(args: tuple[Any, ...]) -> list[tuple[Any, ...]]:
    """The arguments of several calls that together do what one on lists of large tensors does."""
    first = args[0] if args and isinstance(args[0], (list, tuple)) else ()
    if len(first) < 2 or first[0].is_cpu or any(isinstance(a, Tensor) and a.dim() for a in args):
        return [args]
    ends, size = [0], 0
    for number, tensor in enumerate(first):
        size += 8 * tensor.numel()
        if size > RESIDENT_BYTES // 2 and number > ends[-1]:
            ends, size = [*ends, number], 8 * tensor.numel()
    cuts = [slice(*pair) for pair in zip(ends, [*ends[1:], None], strict=True)]
    return [tuple(a[cut] if isinstance(a, (list, tuple)) else a for a in args) for cut in cuts]
