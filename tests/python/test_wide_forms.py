"""A wide form gives a kernel its twins, and must not hide what the kernel does."""

import pytest
import shardiff
import torch
import torch.nn.functional as F
from support import PASSES, missing_text, report, write_raw
from torch import nn
from torch.utils.checkpoint import checkpoint


def raw(values, dtype):
    """As an extension's result: computed in fp32, and written where no operator sees it."""
    return write_raw_into(torch.empty(values.shape, dtype=dtype), values)


def write_raw_into(target, values):
    write_raw(target, values.detach())
    return target


def swiglu(gate, up):
    return F.silu(gate) * up


def fused_swiglu(forward_factor=1, backward_factor=1, steepness=1):
    class FusedSwiGLU(torch.autograd.Function):
        @staticmethod
        def forward(context, gate, up):
            context.save_for_backward(gate, up)
            a, b = gate.float(), up.float()
            return raw(a * (a * steepness).sigmoid() * b * forward_factor, gate.dtype)

        @staticmethod
        def backward(context, gradient):
            (a, b), g = (t.float() for t in context.saved_tensors), gradient.float()
            da = g * b * a.sigmoid() * (1 + a * (1 - a.sigmoid())) * backward_factor
            return raw(da, gradient.dtype), raw(g * F.silu(a), gradient.dtype)

    return FusedSwiGLU


def with_form(kernel, form=swiglu):
    shardiff.wide_form(kernel)(form)
    return kernel


class Block(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(16, 96), nn.Linear(16, 96), nn.Linear(96, 16)
        self.activation = activation

    def forward(self, x):
        return x + self.down(self.activation(self.gate(x), self.up(x)))


def compare(activation, reference=swiglu, dtype=torch.bfloat16, run=lambda model, x: model(x)):
    for folder, each in (("reference", reference), ("kernel", activation)):
        torch.manual_seed(0)
        model, x = (
            nn.Sequential(Block(swiglu), Block(each)).to(dtype),
            torch.randn(48, 16).to(dtype),
        )
        with shardiff.capture(model, folder):
            run(model, x).float().square().mean().backward()
    return report("check", "reference", "kernel")


def assert_held(result):
    assert result["verdict"] in PASSES, result["missing"] or result["step"]["fault"]
    assert not result["step"]["lost_twins"]
    assert max(each["limit"] for each in result["step"]["results"]) < 1e-8
    assert 1e-4 <= result["coverage"]["sensitivity"] <= 1e-3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_function_gets_twins_in_both_passes_and_is_the_weakest_link(dtype):
    kernel = fused_swiglu()
    bound_before = kernel.apply
    with_form(kernel)
    assert_held(compare(bound_before, dtype=dtype))


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_under_checkpointing(is_reentrant):
    def run(model, x):
        return checkpoint(model[1], model[0](x), use_reentrant=is_reentrant)

    assert_held(compare(with_form(fused_swiglu()).apply, run=run))


def test_a_plain_function_around_a_function():
    kernel = fused_swiglu()

    def wrapper(gate, up):
        return kernel.apply(gate.contiguous(), up * 1)

    assert_held(compare(with_form(wrapper)))


def add_into(out, a, b):
    write_raw(out, a.float() + b.float())


def test_a_plain_function_that_writes_an_argument():
    def activation(gate, up):
        out = torch.empty_like(gate)
        add_into(out, gate.detach(), up.detach())
        return gate * out

    with_form(add_into, lambda out, a, b: out.copy_(a + b))
    assert_held(compare(activation, lambda gate, up: gate * (gate + up).detach()))


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_a_factor_of_a_thousandth_shows_in_bf16(direction):
    result = compare(with_form(fused_swiglu(**{f"{direction}_factor": 1.001})).apply)
    fault = result["step"]["fault"]
    assert (result["verdict"], fault["module"], fault["pass"]) == ("defect", "1", direction)
    assert result["causes"][0]["name"] == "wrong-scale"
    assert fault["factor"] == pytest.approx(1.001, abs=3e-4)


def test_an_operator_whose_scale_is_off_by_2_percent():
    def attention(q, k, scale=1.0):
        return (q @ k.T * scale).softmax(-1) @ k

    @torch.library.custom_op("forms::attention", mutates_args=())
    def operator(q: torch.Tensor, k: torch.Tensor) -> torch.Tensor:
        return raw(attention(q.float(), k.float(), 1.02), q.dtype)

    with_form(operator, attention)
    sides = (lambda a, b, f=f: a * f(a.detach(), b.detach()) for f in (operator, attention))
    result = compare(*sides)
    assert (result["verdict"], result["first_faulty"]) == ("defect", "1")
    assert result["step"]["fault"]["line"]["operator"] == "forms::attention"


def test_a_kernel_that_both_sides_have_cannot_pass_on_its_form():
    kernel = with_form(fused_swiglu(steepness=1.1)).apply
    result = compare(kernel, kernel)
    assert result["verdict"] == "inconclusive"
    assert "from its wide form" in missing_text(result)


def test_a_wrong_form_is_no_defect():
    result = compare(with_form(fused_swiglu(), lambda gate, up: F.gelu(gate) * up).apply)
    assert result["verdict"] == "inconclusive"
    assert "the form is wrong" in missing_text(result)


def test_cancellation_inside_a_correct_kernel_is_no_fault():
    def difference(a, b):
        return (a * 1.01 + b * 0.01) - a

    def in_own_dtype(a, b):
        return raw(difference(a, b), a.dtype)

    with_form(in_own_dtype, difference)
    holder = nn.Module()
    holder.kernel = in_own_dtype
    result = compare(
        lambda a, b: a * holder.kernel(a.detach(), b.detach()),
        lambda a, b: a * difference(a, b).detach(),
    )
    assert result["verdict"] != "defect"


def test_without_a_form_the_note_has_the_kernels_line():
    result = compare(fused_swiglu().apply)
    assert result["verdict"] == "inconclusive"
    assert all(each["line"].startswith("support.py:") for each in result["step"]["lost_twins"])
    assert "or run in fp32" in result["notes"][0]


def test_anything_else_is_refused():
    for kernel in ("swiglu", nn.ReLU(), nn.ReLU):
        with pytest.raises(ValueError, match="a plain function"):
            shardiff.wide_form(kernel)
