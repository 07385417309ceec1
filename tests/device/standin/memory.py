"""The device's memory. Each of its storages points into a CPU storage, which it keeps alive."""

import torch
from torch._C import DispatchKey, DispatchKeySet

from standin.backend import DEVICE

CPU = torch.device("cpu")
CPU_KERNEL = DispatchKeySet(DispatchKey.CPU)
SET = torch.ops.aten.set_.source_Storage_storage_offset


def device_storage(backing):
    storage = torch._C._construct_storage_from_data_pointer(
        backing.data_ptr(), DEVICE, backing.nbytes()
    )
    storage.backing = backing
    return storage


def point(tensor, storage, like):
    """The CPU's set_ touches no values, so it serves for a tensor on any device."""
    return SET.redispatch(
        CPU_KERNEL, tensor, storage, like.storage_offset(), like.shape, like.stride()
    )


def on_host(tensor):
    """The same bytes as a CPU tensor. Call it only where no dispatch mode is on."""
    if tensor.is_cpu:
        return tensor
    backing = getattr(tensor.untyped_storage(), "backing", None)
    backing = torch.UntypedStorage(0) if backing is None else backing
    host = torch.empty(0, dtype=tensor.dtype, device=CPU)
    return host.set_(backing, tensor.storage_offset(), tensor.shape, tensor.stride())


def on_device(tensor, storage):
    return point(torch._C._acc.create_empty_tensor((0,), tensor.dtype), storage, tensor)


def follow(tensor, host):
    """Gives a device tensor the shape and the memory that a kernel has left its CPU form with."""
    storage, backing = tensor.untyped_storage(), host.untyped_storage()
    if (storage.data_ptr(), storage.nbytes()) != (backing.data_ptr(), backing.nbytes()):
        # A storage that grows stays the same one. A swap needs equal sizes, or one of zero.
        for contents in (torch.UntypedStorage(0), backing):
            storage._swap_data_ptr_(device_storage(contents))
        storage.backing = backing
    if (tensor.shape, tensor.stride()) != (host.shape, host.stride()):
        point(tensor, storage, host)
