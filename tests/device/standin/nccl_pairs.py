"""Sends and receives that behave as NCCL's do, above all inside batch_isend_irecv.

There a call returns no Work and keeps no reference to its tensor, and nothing moves until the
group ends. NCCL has no tags either: messages match by their order.
"""

import weakref
from functools import partial

import torch
import torch.distributed as dist

from standin.backend import NAME
from standin.memory import on_host
from standin.nccl import Work, collective, gloo, no_work, wait_unseen

OPEN_GROUPS = []


class Message:
    """An address, which does not keep its memory from being freed."""

    def __init__(self, tensor, group, peer, is_sent):
        self.backend, self.peer, self.is_sent = gloo(group), peer, is_sent
        self.storage = weakref.ref(tensor.untyped_storage())
        self.host = on_host(tensor)

    def start(self):
        """Returns what finishes it. Memory that was freed has since been used for other things."""
        self.bytes = self.host.clone().view(-1).view(torch.uint8)
        if self.storage() is None:
            self.bytes.fill_(0x3F)
        move = self.backend.send if self.is_sent else self.backend.recv
        return partial(self.finish, move([self.bytes], self.peer, 0))

    def finish(self, work):
        wait_unseen(work)
        if not self.is_sent:
            self.host.copy_(self.bytes.view(self.host.dtype).view(self.host.shape))


def post(is_sent, tensors, group, peer, tag):
    message = Message(tensors[0], group, peer, is_sent)
    if OPEN_GROUPS:
        OPEN_GROUPS[-1].append(message)
        return no_work()
    return Work(message.start()).boxed()


collective("send")(partial(post, True))
collective("recv_")(partial(post, False))


def start_group(group, device):
    OPEN_GROUPS.append([])


def end_group(group, device):
    with torch._C._DisableTorchDispatch():
        endings = [message.start() for message in OPEN_GROUPS.pop()]
    return Work(lambda: [finish() for finish in endings])


class Coalescing:
    """Gloo's backend, but for one answer, which makes batch_isend_irecv open a group."""

    supports_coalescing = True

    def __init__(self, backend):
        self.backend = backend

    def __getattr__(self, name):
        return getattr(self.backend, name)


def backend_for(group, device, original=dist.ProcessGroup._get_backend):
    backend = original(group, device)
    return Coalescing(backend) if device.type == NAME else backend


dist.ProcessGroup._get_backend = backend_for
dist.ProcessGroup._start_coalescing = start_group
dist.ProcessGroup._end_coalescing = end_group
