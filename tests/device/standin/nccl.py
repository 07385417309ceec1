"""Collectives that behave as NCCL's do. Gloo moves copies of the bytes.

A blocking call returns no Work. An asynchronous one writes its result only when it is waited for,
and by no operator, so a reader that does not wait always sees the old values.
"""

import threading
from datetime import timedelta
from functools import partial, wraps

import torch
import torch.distributed as dist

from standin import probes
from standin.backend import NAME
from standin.kernels import operator, register, require
from standin.memory import on_host

BACKEND = f"cpu:gloo,{NAME}:gloo"  # for init_process_group
WORKS = []  # C++ does not keep the Python half of a Work alive
CALLER = threading.local()
wait_unseen = dist.Work.wait  # for Gloo's part, which a capture's patches must not see


class Work(dist.Work):
    def __init__(self, finish, result=None):
        super().__init__()
        self.finish, self.tensors = finish, result
        WORKS.append(self)

    def is_completed(self):
        return self.finish is None

    def wait(self, timeout=None):
        if timeout is None:  # only C++ always gives one
            return wait_as_nccl_would(self)
        if self.finish is not None:
            with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), torch.no_grad():
                self.finish()
        self.finish = self.tensors = None
        return True

    def get_future(self):
        future, tensors = torch.futures.Future(), self.tensors
        self.wait(timedelta(0))
        future.set_result(tensors)
        return future


def wait_as_nccl_would(work):
    """NCCL's Work has only the base class's method, which a capture may have patched."""
    return dist.Work.wait(work)


def no_work():
    return dist.Work.boxed(None)


def gloo(boxed):
    return dist.ProcessGroup.unbox(boxed)._get_backend(torch.device("cpu"))


def taken(tensor):
    require(tensor.is_contiguous(), "Tensors must be contiguous")
    return on_host(tensor).clone()


def deliver(targets, values, async_op):
    hosts = [on_host(target) for target in targets]

    def finish():
        for host, value in zip(hosts, values, strict=True):
            host.copy_(value.view(host.shape))

    if async_op:
        return Work(finish, list(targets)).boxed()
    finish()
    return no_work()


def gathered(tensor, group):
    """Every rank's values."""
    backend, mine = gloo(group), taken(tensor)
    parts = [torch.empty_like(mine) for _ in range(backend.size())]
    wait_unseen(backend.allgather([parts], [mine]))
    return parts


def premultiplied(tensor):
    """NCCL reads a factor that is a tensor through a pointer to the data's dtype."""
    factor = CALLER.reduction.factor
    if isinstance(factor, torch.Tensor):
        require(factor.dtype == tensor.dtype, f"expected {tensor.dtype} but found {factor.dtype}")
        factor = on_host(factor).reshape(())
    return taken(tensor) * factor


def reduced(tensor, group, reduction):
    kind = dist.ReduceOp.RedOpType(reduction.op())
    is_premultiplied = kind == dist.ReduceOp.PREMUL_SUM
    parts = torch.stack(gathered(premultiplied(tensor) if is_premultiplied else tensor, group))
    folds = {"AVG": torch.mean, "MAX": torch.amax, "MIN": torch.amin, "PRODUCT": torch.prod}
    return folds.get(kind.name, torch.sum)(parts, 0).to(tensor.dtype)


def own_part(tensor, group):
    return tensor.flatten().chunk(gloo(group).size())[gloo(group).rank()]


def collective(name):
    def counted(function, *args, **kwargs):
        probes.CALLS[f"c10d::{name}"] += 1
        with torch._C.DisableTorchFunction():
            return function(*args, **kwargs)

    return lambda function: register(operator(f"c10d::{name}"), partial(counted, function))


@collective("allreduce_")
def all_reduce(tensors, group, reduction, sparse_indices, async_op=True, timeout=-1):
    return tensors, deliver(tensors, [reduced(t, group, reduction) for t in tensors], async_op)


@collective("allreduce_coalesced_")
def all_reduce_many(tensors, group, reduction, async_op=True, timeout=-1):
    return deliver(tensors, [reduced(t, group, reduction) for t in tensors], async_op)


@collective("broadcast_")
def broadcast(tensors, group, root, root_tensor, async_op=True, timeout=-1):
    return tensors, deliver(tensors, [gathered(tensors[0], group)[root]], async_op)


@collective("allgather_")
def all_gather(outputs, inputs, group, async_op=True, timeout=-1):
    return outputs, deliver(outputs[0], gathered(inputs[0], group), async_op)


@collective("_allgather_base_")
def all_gather_flat(output, tensor, group, async_op=True, timeout=-1):
    return output, deliver([output], [torch.stack(gathered(tensor, group))], async_op)


@collective("allgather_into_tensor_coalesced_")
def all_gather_many(outputs, inputs, group, async_op=True):
    return deliver(outputs, [torch.stack(gathered(t, group)) for t in inputs], async_op)


@collective("_reduce_scatter_base_")
def reduce_scatter_flat(output, tensor, group, reduction, async_op=True, timeout=-1):
    return output, deliver([output], [own_part(reduced(tensor, group, reduction), group)], async_op)


@collective("reduce_scatter_tensor_coalesced_")
def reduce_scatter_many(outputs, inputs, group, reduction, async_op=True, timeout=-1):
    parts = [own_part(reduced(t, group, reduction), group) for t in inputs]
    return deliver(outputs, parts, async_op)


@collective("scatter_")
def scatter(outputs, inputs, group, root, async_op=True, timeout=-1):
    options, part = dist.ScatterOptions(), taken(outputs[0])
    options.rootRank = root
    wait_unseen(
        gloo(group).scatter([part], [[taken(t) for t in parts] for parts in inputs], options)
    )
    return outputs, deliver(outputs, [part], async_op)


@collective("alltoall_base_")
def all_to_all(output, tensor, group, output_sizes, input_sizes, async_op=True, timeout=-1):
    result = taken(output)
    wait_unseen(gloo(group).alltoall_base(result, taken(tensor), output_sizes, input_sizes))
    return deliver([output], [result], async_op)


@collective("barrier")
def barrier(tensor, group, devices, async_op=True, timeout=-1):
    wait_unseen(gloo(group).barrier())
    return Work(partial(probes.wait, "barrier")).boxed()


def remembering_the_reduction(method):
    """A kernel in Python is told the kind of reduction, but not its factor."""

    @wraps(method)
    def call(group, *args, **kwargs):
        outer = getattr(CALLER, "reduction", None)
        CALLER.reduction = getattr(kwargs.get("opts", args[-1]), "reduceOp", None)
        try:
            return method(group, *args, **kwargs)
        finally:
            CALLER.reduction = outer

    return call


for method in ("allreduce", "reduce_scatter_single", "_reduce_scatter_base"):
    setattr(
        dist.ProcessGroup, method, remembering_the_reduction(getattr(dist.ProcessGroup, method))
    )
