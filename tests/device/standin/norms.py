"""RMS and layer norms. CUDA's keep fp32 statistics, and need weights of the input's dtype."""

import torch

from standin.kernels import accumulated, accumulator, kernel, require, require_one_dtype

aten = torch.ops.aten


def last(shape):
    return list(range(-len(shape), 0))


@kernel("_fused_rms_norm")
def rms_norm(x, shape, weight, eps):
    require_one_dtype(x, weight)
    eps = torch.finfo(accumulator(x.dtype)).eps if eps is None else eps
    wide = accumulated(x)
    rstd = (wide.square().mean(last(shape), keepdim=True) + eps).rsqrt()
    y = wide * rstd * (1 if weight is None else weight)
    return y.to(x.dtype).contiguous(), rstd.contiguous()


@kernel("_fused_rms_norm_backward")
def rms_norm_backward(grad, x, shape, rstd, weight, wanted):
    require_one_dtype(grad, x, weight)
    require(rstd.dtype == accumulator(x.dtype), "rstd has the wrong dtype")
    grad, normed = accumulated(grad), x * rstd
    scaled = grad if weight is None else grad * weight
    dx = (scaled - normed * (scaled * normed).mean(last(shape), keepdim=True)) * rstd
    dweight = (grad * normed).reshape(-1, *shape).sum(0)
    pairs = zip((dx, dweight), wanted, strict=True)
    return tuple(t.to(x.dtype).contiguous() if is_wanted else None for t, is_wanted in pairs)


@kernel("native_layer_norm")
def layer_norm(x, shape, weight, bias, eps):
    require_one_dtype(x, weight, bias)
    y, mean, rstd = aten.native_layer_norm(
        accumulated(x), shape, accumulated(weight), accumulated(bias), eps
    )
    return y.to(x.dtype), mean, rstd


@kernel("native_layer_norm_backward")
def layer_norm_backward(grad, x, shape, mean, rstd, weight, bias, wanted):
    require_one_dtype(grad, x, weight, bias)
    require(mean.dtype == rstd.dtype == accumulator(x.dtype), "the statistics have the wrong dtype")
    wide_grad, wide_x, weight, bias = map(accumulated, (grad, x, weight, bias))
    gradients = aten.native_layer_norm_backward(
        wide_grad, wide_x, shape, mean, rstd, weight, bias, wanted
    )
    return tuple(None if t is None else t.to(x.dtype) for t in gradients)
