"""Operators that mix dtypes on CUDA, or that insist on one."""

from functools import partial

import torch

from standin.kernels import HALVES, accumulated, composite, kernel, operator, require

aten = torch.ops.aten


def softmax(op, x, dim, half_to_float):
    require(not half_to_float or x.dtype == torch.float16, "conversion is for fp16 only")
    return op(x.float() if half_to_float else x, dim, False)


def softmax_backward(op, grad, out, dim, input_dtype):
    is_converted = (grad.dtype, input_dtype) == (torch.float32, torch.float16)
    require(is_converted or grad.dtype == input_dtype, "the gradient has the wrong dtype")
    return op(grad, out, dim, grad.dtype).to(input_dtype)


def choose_softmax(op, x, dim, dtype=None):
    if (x.dtype, dtype) == (torch.float16, torch.float32):
        return op(x, dim, True)
    return op(x if dtype is None else x.to(dtype), dim, False)


for name in ("softmax", "log_softmax"):
    forward, backward = operator(f"_{name}"), operator(f"_{name}_backward_data")
    kernel(f"_{name}")(partial(softmax, forward))
    kernel(f"_{name}_backward_data")(partial(softmax_backward, backward))
    composite(f"{name}.int")(partial(choose_softmax, forward))


def product(function, *args, **options):
    """With out_dtype, which is the last argument."""
    *tensors, dtype = args
    given = tensors[-1].dtype
    is_allowed = dtype == given or (given in HALVES and dtype == torch.float32)
    require(is_allowed, "out_dtype must be the inputs', or fp32 for fp16 and bf16")
    return function(*map(accumulated, tensors), **options).to(dtype)


for name in ("mm", "bmm", "addmm", "baddbmm"):
    kernel(f"{name}.dtype")(partial(product, getattr(torch, name)))


def require_fp32(*values):
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    require(all(t.dtype == torch.float32 for t in tensors), "expected scalar type Float")


def fused_adam(op, weights, grads, means, squares, maxima, steps, **options):
    """The kernel reads its steps and its scalars through pointers to float."""
    require_fp32(*steps, *options.values())
    for same in zip(weights, grads, means, squares, strict=True):
        require(len({(t.dtype, t.stride()) for t in same}) == 1, "dtypes and layouts must agree")
    op(weights, grads, means, squares, maxima, steps, **options)


for name in ("_fused_adam_", "_fused_adamw_", "_fused_adam_.tensor_lr", "_fused_adamw_.tensor_lr"):
    kernel(name)(partial(fused_adam, operator(name)))


@kernel("_amp_foreach_non_finite_check_and_unscale_")
def unscale(gradients, found_inf, inverse):
    require_fp32(found_inf, inverse)
    aten._amp_foreach_non_finite_check_and_unscale_(gradients, found_inf, inverse)


@kernel("_amp_update_scale_")
def update_scale(scale, tracker, found_inf, *rule):
    require_fp32(scale, found_inf)
    require(tracker.dtype == torch.int32, "the growth tracker must be int32")
    return aten._amp_update_scale_(scale, tracker, found_inf, *rule)
