"""Fused kernels of other libraries write through pointers. Correct ones must not be a `defect`.

Their twins are lost, and the report must say so.
"""

from functools import partial

import pytest
import shardiff
import torch
import torch.distributed as dist
from comparing import (
    BF16,
    FP32,
    REFERENCE,
    TESTED,
    backward_pass,
    checked,
    on_cpu,
    on_device,
    prepared,
)
from forks import on_ranks, run_forked
from standin import DEVICE
from standin.memory import on_host
from torch import nn


def by_pointer(operation, *tensors):
    """On the CPU's side it is an ordinary operator."""
    if tensors[0].is_cpu:
        return operation(*tensors)
    with torch._C._DisableTorchDispatch(), torch.no_grad():
        return operation(*map(on_host, tensors))


def make():
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 4))


def assert_lost_and_no_fault():
    report = checked("identical", "rounding", "inconclusive")
    assert report["step"]["lost_twins"]
    assert all("could be tested only to" in each["what"] for each in report.get("missing", []))


class FusedSGD(torch.optim.Optimizer):
    def step(self):
        for weight in self.param_groups[0]["params"]:
            by_pointer(partial(torch.Tensor.add_, alpha=-0.1), weight.data, weight.grad)


def test_an_optimizer_that_writes_master_weights():
    """As FusedAdam does. The master weights are older than the capture."""
    x = torch.randn(4, 8)
    for folder, device in ((REFERENCE, "cpu"), (TESTED, DEVICE)):
        model, inputs = prepared(make, [x], device, BF16)
        masters = {weight: weight.detach().float() for weight in model.parameters()}
        optimizer = FusedSGD(masters.values(), {"lr": 0.1})
        with shardiff.capture(model, folder):
            backward_pass(model, *inputs)
            for weight, master in masters.items():
                master.grad = weight.grad.float()
            optimizer.step()
            for weight, master in masters.items():
                weight.data.copy_(master)
    assert_lost_and_no_fault()


def test_a_gradient_buffer_that_was_zeroed_before_the_capture():
    """As Megatron's fused accumulation does with main_grad."""

    def accumulate(weight):
        by_pointer(torch.Tensor.add_, weight.main_grad, weight.grad)
        weight.grad = None

    x = torch.randn(4, 8)
    for folder, device in ((REFERENCE, "cpu"), (TESTED, DEVICE)):
        model, inputs = prepared(make, [x], device, FP32)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for weight in model.parameters():
            weight.main_grad = torch.zeros_like(weight)
            weight.register_post_accumulate_grad_hook(accumulate)
        with shardiff.capture(model, folder):
            backward_pass(model, *inputs)
            for weight in model.parameters():
                weight.grad = weight.main_grad
            optimizer.step()
    assert_lost_and_no_fault()


@pytest.mark.parametrize("async_op", [False, True], ids=["blocking", "asynchronous"])
def test_scaling_what_a_collective_has_just_written(async_op):
    """As Megatron's clipping does, with multi_tensor_scale."""

    def step(model, x):
        backward_pass(model, x if x.is_cpu else x.chunk(2)[dist.get_rank()])
        for weight in model.parameters():
            if not x.is_cpu:
                work = dist.all_reduce(weight.grad, dist.ReduceOp.AVG, async_op=async_op)
                assert not async_op or work.wait()
            by_pointer(lambda gradient: gradient.mul_(0.5), weight.grad)
        torch.optim.SGD(model.parameters(), 0.1).step()

    x = torch.randn(4, 8)
    run_forked(lambda: on_cpu(make, x, dtype=FP32, step=step))
    on_ranks(lambda: on_device(make, x, dtype=FP32, step=step))
    assert_lost_and_no_fault()
