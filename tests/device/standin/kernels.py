"""How a function of CPU tensors becomes a kernel of the device."""

import warnings
from functools import partial

import torch
from torch import Tensor

from standin import memory, probes
from standin.backend import DEVICE

HALVES = (torch.float16, torch.bfloat16)
LIBRARIES = {space: torch.library.Library(space, "IMPL") for space in ("aten", "c10d")}
REGISTERED = set()

# The host needs their result, or its size.
WAITING = {
    "aten::_local_scalar_dense", "aten::equal", "aten::nonzero", "aten::masked_select",
    "aten::bincount", "aten::_unique", "aten::_unique2", "aten::unique_dim",
    "aten::unique_consecutive", "aten::repeat_interleave",
}  # fmt: skip
# They take indices from the CPU too, and wait to count a mask's elements.
INDEXING = {"aten::index", "aten::_index_put_impl_"}
TAKING_CPU_TARGETS = {"aten::_ctc_loss", "aten::_ctc_loss_backward", "aten::_cudnn_ctc_loss"}
# cuBLAS has no products of integers.
PRODUCTS = {"aten::dot", "aten::mv", "aten::addmv", "aten::mm", "aten::addmm", "aten::bmm"}
# The CPU has no kernel of its own for these, but knows its own way through them.
COMPOSED_FOR_THE_CPU = {"aten::convolution", "aten::convolution_backward"}


def require(condition, message):
    if not condition:
        raise RuntimeError(message)


def require_one_dtype(*tensors):
    dtypes = {tensor.dtype for tensor in tensors if tensor is not None}
    require(len(dtypes) == 1, f"expected one dtype, but found {dtypes}")


def accumulator(dtype):
    return torch.float32 if dtype in HALVES else dtype


def accumulated(tensor):
    """In the dtype that CUDA's kernels compute in."""
    return None if tensor is None else tensor.to(accumulator(tensor.dtype))


class Launch:
    """One call of a kernel: its arguments go to the host, and its results come back."""

    def __init__(self, name):
        self.name = name
        self.tensors = {}  # by the id of its CPU form: that, and the device's tensor
        self.storages = {}  # the device's, by the CPU storage behind it

    def to_host(self, value):
        if isinstance(value, Tensor):
            if value.is_cpu:
                is_allowed = not value.dim() or self.name in INDEXING | TAKING_CPU_TARGETS
                require(is_allowed, f"{self.name}: expected all tensors to be on the same device")
                return value
            host = memory.on_host(value)
            self.tensors[id(host)] = host, value
            self.storages[host.untyped_storage()._cdata] = value.untyped_storage()
            return host
        if isinstance(value, (list, tuple)):
            return [self.to_host(item) for item in value]
        return memory.CPU if isinstance(value, torch.device) else value

    def to_device(self, value):
        if isinstance(value, (list, tuple)):
            return (list if isinstance(value, list) else tuple)(map(self.to_device, value))
        if not isinstance(value, Tensor) or getattr(value, "stays_on_host", False):
            return value
        if id(value) in self.tensors:
            return self.tensors[id(value)][1]
        backing = value.untyped_storage()
        if backing._cdata not in self.storages:
            probes.note_allocation(self.name, value)
            self.storages[backing._cdata] = memory.device_storage(backing)
        return memory.on_device(value, self.storages[backing._cdata])


def launch(name, is_mutating, function, /, *args, **kwargs):
    probes.CALLS[name] += 1
    call = Launch(name)
    with torch._C.DisableTorchFunction(), torch._C._DisableAutocast():
        args, kwargs = call.to_host(args), {k: call.to_host(v) for k, v in kwargs.items()}
        if name in WAITING or (name in INDEXING and has_mask(args[1])):
            probes.wait(name)
        require(name not in PRODUCTS or is_inexact(args[0]), f"{name} takes no integers")
        result = function(*args, **kwargs)
        for host, tensor in call.tensors.values() if is_mutating else ():
            memory.follow(tensor, host)
        return call.to_device(result)


def has_mask(indices):
    return any(index is not None and index.dtype == torch.bool for index in indices)


def is_inexact(tensor):
    return tensor.is_floating_point() or tensor.is_complex()


def operator(name):
    """Takes "add.Tensor" or "c10d::send"."""
    space, _, name = name.rpartition("::")
    base, _, overload = name.partition(".")
    return getattr(getattr(getattr(torch.ops, space or "aten"), base), overload or "default")


def register(op, function, key="PrivateUse1"):
    REGISTERED.add((op, key))
    with warnings.catch_warnings():  # c10d has kernels for any device, which these replace
        warnings.simplefilter("ignore")
        LIBRARIES[op.namespace].impl(op, function, key)


def register_on_host(op, function):
    register(op, partial(launch, op._schema.name, op._schema.is_mutable, function))


def kernel(*names):
    """The function gets and returns CPU tensors. Trailing defaults are left out of the call."""

    def add(function):
        for op in map(operator, names):
            register_on_host(op, function)
            # A capture asks whether an operator has a CUDA kernel, as it has in a CUDA build.
            if not op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CUDA):
                register(op, function, "CUDA")
        return function

    return add


def device_kernel(*names, key="PrivateUse1"):
    """The function gets the device's own tensors."""

    def add(function):
        for name in names:
            register(operator(name), function, key)
        return function

    return add


def composite(*names):
    """For an operator that chooses others by device. Autograd and a capture see only those."""
    return device_kernel(*names, key="AutogradPrivateUse1")


def call_on_cpu(op, tensor_places, /, *args, **kwargs):
    # A number that PyTorch had wrapped in a tensor arrives bare, and needs another overload.
    has_number = any(n < len(args) and not isinstance(args[n], Tensor) for n in tensor_places)
    return (op.overloadpacket if has_number else op)(*args, **kwargs)


def borrow_the_rest():
    """Every other operator gets the CPU's kernel, if the CPU has one."""
    for name in torch._C._dispatch_get_all_op_names():
        has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key(name, "CPU")
        if not name.startswith("aten::") or not (has_kernel or name in COMPOSED_FOR_THE_CPU):
            continue
        op = operator(name)
        if (op, "PrivateUse1") in REGISTERED:
            continue
        if op.is_view or op._schema.name == "aten::set_":  # these touch no values
            register(op, partial(op.redispatch, memory.CPU_KERNEL))
        else:
            places = [n for n, a in enumerate(op._schema.arguments) if str(a.type) == "Tensor"]
            register_on_host(op, partial(call_on_cpu, op, places))


def is_on_device(tensor):
    return tensor.device.type == DEVICE.type
