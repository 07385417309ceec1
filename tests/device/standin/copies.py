"""Copies to and from the host, and streams."""

import torch

from standin import memory, probes
from standin.kernels import device_kernel


@device_kernel("copy_")
def copy(target, source, non_blocking=False):
    if not isinstance(source, torch.Tensor):
        source = torch.scalar_tensor(source, dtype=target.dtype, device="cpu")
    if target.is_cpu != source.is_cpu and not non_blocking and target.numel():
        probes.wait("copy to the host" if target.is_cpu else "copy to the device")
    if target.is_cpu and non_blocking:
        # The device writes the bytes later, where no operator shows it.
        values, bytes_ = memory.on_host(source).clone(), target.detach()
        probes.UNFINISHED.append(lambda: write_unseen(bytes_, values))
    else:
        memory.on_host(target).copy_(memory.on_host(source))
    return target


def write_unseen(target, values):
    with torch._C._DisableTorchDispatch():
        target.data.copy_(values)


@device_kernel("_to_copy")
def to_copy(source, *, dtype=None, device=None, non_blocking=False, memory_format=None, **_):
    """PyTorch's own would ask for pinned memory, which this device lacks."""
    with torch._C.DisableTorchFunction():
        made = torch.empty_like(
            memory.on_host(source),
            dtype=dtype,
            memory_format=memory_format or torch.preserve_format,
        )
        if (device or source.device).type == "cpu":
            return copy(made.zero_(), source, non_blocking)
        if (device or source.device).type == "meta":
            return made.to("meta")
        probes.note_allocation("aten::_to_copy", made)
        made = memory.on_device(made, memory.device_storage(made.untyped_storage()))
        return copy(made, source, non_blocking)


@device_kernel("record_stream")
def record_stream(tensor, stream):
    probes.RECORDED_STREAMS.append((tensor.dtype, tensor.shape, stream))
