"""Kernels that write through a pointer, and custom operators with effects that no schema shows."""

import gc

import pytest
import shardiff
import torch
import torch.distributed as dist
from support import PASSES, capture_step, on_ranks, report, write_raw
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.utils._python_dispatch import _disable_current_modes


def model_and_batch():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4)), torch.randn(6, 8)


def scale_raw(tensor, factor):
    with _disable_current_modes():
        write_raw(tensor, tensor.detach() * factor)


def assert_passes_with_a_lost_twin():
    result = report("check", "full", "raw")
    assert result["verdict"] in PASSES
    assert result["step"]["lost_twins"]


class RawSGD(torch.optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            with _disable_current_modes():
                write_raw(parameter, parameter.detach() - 0.1 * parameter.grad)


@pytest.mark.parametrize("is_frozen", [False, True], ids=["seen", "hidden-from-gc"])
def test_master_weights_that_nothing_reads_before_the_step(is_frozen):
    for folder, kind in (("full", torch.optim.SGD), ("raw", RawSGD)):
        model, x = model_and_batch()
        flat = nn.utils.parameters_to_vector(model.parameters()).detach()
        optimizer = kind([flat], 0.1)
        if is_frozen:
            gc.freeze()
        with shardiff.capture(model, folder):
            model(x).square().mean().backward()
            flat.grad = torch.cat([p.grad.flatten() for p in model.parameters()])
            optimizer.step()
            sizes = [p.numel() for p in model.parameters()]
            for parameter, new in zip(model.parameters(), flat.split(sizes), strict=True):
                parameter.data.copy_(new.view_as(parameter))
        gc.unfreeze()
    assert_passes_with_a_lost_twin()


def test_a_workspace_from_before_the_capture():
    class ThroughWorkspace(nn.Tanh):
        workspace = torch.zeros(6, 16)

        def forward(self, x):
            y = x.tanh()
            write_raw(self.workspace, y.detach())
            return self.workspace + (y - y.detach())

    model, x = model_and_batch()
    capture_step(model, "full", x)
    model[1] = ThroughWorkspace()
    model.zero_grad()
    capture_step(model, "raw", x)
    assert_passes_with_a_lost_twin()


def test_a_gradient_that_was_zeroed_before_the_capture():
    model, x = model_and_batch()
    capture_step(model, "full", x)
    bias = model[2].bias
    bias.main_grad = torch.zeros_like(bias)
    bias.register_post_accumulate_grad_hook(lambda p: write_raw(p.main_grad, p.grad))
    model.zero_grad()
    gc.freeze()
    capture_step(model, "raw", x)
    gc.unfreeze()
    assert_passes_with_a_lost_twin()


def with_future(gradient):
    dist.all_reduce(gradient, async_op=True).get_future().wait()


REDUCTIONS = {
    "blocking": dist.all_reduce,
    "work": lambda gradient: dist.all_reduce(gradient, async_op=True).wait(),
    "future": with_future,
    "functional": lambda gradient: functional.wait_tensor(
        torch.ops._c10d_functional.all_reduce_(gradient, "sum", dist.group.WORLD.group_name)
    ),
    "ddp": None,
}


@pytest.mark.parametrize("way", REDUCTIONS)
def test_scaling_what_a_collective_has_just_written(way):
    def scale_after_reducing(rank):
        model, x = model_and_batch()
        if way == "ddp":
            model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
        with shardiff.capture(model, "raw"):
            (model(x.chunk(2)[rank]).square().mean() * (2 if way == "ddp" else 1)).backward()
            for parameter in model.parameters():
                if way != "ddp":
                    REDUCTIONS[way](parameter.grad)
                scale_raw(parameter.grad, 0.5)

    model, x = model_and_batch()
    capture_step(model, "full", x)
    on_ranks(scale_after_reducing)
    assert_passes_with_a_lost_twin()


@pytest.mark.parametrize("is_raw", [True, False], ids=["raw", "operator"])
def test_filling_a_bucket_next_to_one_that_is_being_reduced(is_raw):
    def reduce_in_buckets(rank):
        model, x = model_and_batch()
        parameters = list(model.parameters())
        buckets = torch.zeros(212).split([p.numel() for p in parameters])
        with shardiff.capture(model, "raw"):
            loss, works = model(x.chunk(2)[rank]).square().mean() / 2, []
            for bucket, gradient in zip(
                buckets, torch.autograd.grad(loss, parameters), strict=True
            ):
                fill = write_raw if is_raw and works else torch.Tensor.copy_
                fill(bucket, gradient.flatten())
                works.append(dist.all_reduce(bucket, async_op=True))
            for parameter, bucket, work in zip(parameters, buckets, works, strict=True):
                work.wait()
                parameter.grad = bucket.view_as(parameter)

    model, x = model_and_batch()
    capture_step(model, "full", x)
    on_ranks(reduce_in_buckets)
    result = report("check", "full", "raw")
    assert (result["verdict"] in PASSES, bool(result["step"]["lost_twins"])) == (True, is_raw)


def test_odd_tensors_that_merely_exist_are_no_obstacle():
    odd = [torch._efficientzerotensor(3), torch._to_functional_tensor(torch.ones(3))]
    model, x = model_and_batch()
    capture_step(model, "run", x)
    assert (report("check", "run")["verdict"] in PASSES, len(odd)) == (True, 2)


EFFECTS = {
    "writes": lambda state, x: state["cache"].copy_(x),
    "counts": lambda state, _: state["cache"].add_(1),
    "points": lambda state, x: write_raw(state["cache"], x),
    "keeps": lambda state, x: state["list"].append(x),
    "keeps_a_view": lambda state, x: state["list"].append(x[0]),
    "replaces": lambda state, x: state.update(cache=state["cache"] + x),
}


@pytest.mark.parametrize("effect", EFFECTS)
@pytest.mark.parametrize("returns", [True, False], ids=["with-result", "without"])
def test_an_operator_with_undeclared_effects_is_called_once(effect, returns):
    state, calls = {"cache": torch.zeros(6, 16), "list": []}, []

    def kernel(x):
        calls.append(x.dtype)
        EFFECTS[effect](state, x)
        return x * 2 if returns else None

    name, schema = f"cache::{effect}_{returns}", f"(Tensor x) -> {'Tensor' if returns else '()'}"
    operator = torch.library.custom_op(name, kernel, mutates_args=(), schema=schema)
    model, x = model_and_batch()
    model[1].register_forward_hook(lambda _, inputs, y: operator(y))
    with torch.no_grad(), shardiff.capture(model, "run"):
        model(x)
    assert calls == [torch.float32]


def test_a_pure_operator_is_still_held_to_its_fp64_path():
    @torch.library.custom_op("cache::pure", mutates_args=())
    def operator(x: torch.Tensor) -> torch.Tensor:
        y = x.tanh()
        y[2] *= x.dtype == torch.float64
        return y * 1

    model, x = model_and_batch()
    with torch.no_grad():
        for folder, function in (("full", torch.tanh), ("wrong", operator)):
            model[1].forward = function
            with shardiff.capture(model, folder):
                model(x)
    result = report("check", "full", "wrong")
    assert (result["verdict"], result["step"]["fault"]["difference"] > 0.1) == ("defect", True)
    assert result["coverage"]["sensitivity"] < 1e-7


def test_a_gradient_beside_grad_is_what_the_optimizer_steps_by():
    class Decoupled(torch.optim.SGD):
        adam_w_mode = True

        def step(self):
            for master in self.param_groups[0]["params"]:
                master.sub_(master.decoupled_grad, alpha=0.1)

    for folder, kind, name in (("a", torch.optim.SGD, "grad"), ("b", Decoupled, "decoupled_grad")):
        model, x = model_and_batch()
        masters = [p.detach().clone() for p in model.parameters()]
        with shardiff.capture(model, folder) as capture:
            model(x).square().mean().backward()
            for master, parameter in zip(masters, model.parameters(), strict=True):
                setattr(master, name, parameter.grad)
            model.zero_grad()
            kind(masters, 0.1).step()
            for master, parameter in zip(masters, model.parameters(), strict=True):
                parameter.data.copy_(master)
    assert report("check", "a", "b")["verdict"] in PASSES
    assert capture.ends.updates[0]["groups"][0]["settings"]["decoupled_weight_decay"] == 1
