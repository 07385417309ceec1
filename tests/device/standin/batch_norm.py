"""Batch norm: PyTorch's own CUDA kernels, cuDNN's, and the pieces of SyncBatchNorm."""

import torch

from standin.kernels import (
    accumulated,
    accumulator,
    composite,
    kernel,
    require,
    require_one_dtype,
)

aten = torch.ops.aten


def others(x):
    return [0, *range(2, x.dim())]


def by_channel(vector, x):
    return vector.view(-1, *[1] * (x.dim() - 2))


def count_of(x):
    return x.numel() // x.shape[1]


def update(running_mean, running_var, mean, variance, count, momentum):
    if running_mean is not None:
        unbiased = variance * count / (count - 1)
        for running, now in ((running_mean, mean), (running_var, unbiased)):
            running.copy_((1 - momentum) * accumulated(running) + momentum * now)


def require_statistics(x, *statistics):
    dtypes = {t.dtype for t in statistics}
    require(dtypes == {accumulator(x.dtype)}, f"statistics in {dtypes} for an input in {x.dtype}")


@kernel("batch_norm_stats")
def stats(x, eps):
    variance, mean = torch.var_mean(accumulated(x), others(x), correction=0)
    return mean, (variance + eps).rsqrt()


@kernel("batch_norm_gather_stats_with_counts")
def gather_stats(x, means, invstds, running_mean, running_var, momentum, eps, counts):
    like = x if running_mean is None else running_mean
    require_one_dtype(like, running_var, counts)
    require_statistics(like, means, invstds)
    counts = accumulated(counts)
    shares = counts[:, None] / counts.sum()
    mean = (means * shares).sum(0)
    variance = ((invstds.pow(-2) - eps + (means - mean).square()) * shares).sum(0)
    update(running_mean, running_var, mean, variance, counts.sum(), momentum)
    return mean, (variance + eps).rsqrt()


@kernel("batch_norm_elemt")
def normalise(x, weight, bias, mean, invstd, eps):
    require_statistics(x, mean, invstd)
    y = (x - by_channel(mean, x)) * by_channel(invstd if weight is None else invstd * weight, x)
    return (y if bias is None else y + by_channel(bias, x)).to(x.dtype)


@kernel("batch_norm_backward_reduce")
def backward_reduce(grad, x, mean, invstd, weight, for_input, for_weight, for_bias):
    require_one_dtype(grad, x)
    require_statistics(x, mean, invstd)
    total = accumulated(grad).sum(others(x))
    moment = (grad * (x - by_channel(mean, x))).sum(others(x))
    return (
        total if for_input else None,
        moment if for_input else None,
        (moment * invstd).to(weight.dtype) if for_weight else None,
        total.to(weight.dtype, copy=True) if for_bias else None,
    )


@kernel("batch_norm_backward_elemt")
def backward_input(grad, x, mean, invstd, weight, total, moment, counts):
    require(counts.dtype == torch.int32, "the counts must be int32")
    require_statistics(x, mean, invstd, total, moment)
    slope = by_channel(invstd.square() * moment / counts.sum(), x)
    centred = grad - by_channel(total / counts.sum(), x) - (x - by_channel(mean, x)) * slope
    return (centred * by_channel(invstd if weight is None else invstd * weight, x)).to(x.dtype)


@kernel("native_batch_norm")
def native(x, weight, bias, running_mean, running_var, training, momentum, eps):
    """Unlike the CPU's, it returns fp32 statistics, and does so in evaluation too."""
    if training:
        variance, mean = torch.var_mean(accumulated(x), others(x), correction=0)
        update(running_mean, running_var, mean, variance, count_of(x), momentum)
    else:
        mean, variance = (
            t.to(accumulator(x.dtype), copy=True) for t in (running_mean, running_var)
        )
    invstd = (variance + eps).rsqrt()
    return normalise(x, weight, bias, mean, invstd, eps), mean, invstd


@kernel("native_batch_norm_backward")
def native_backward(
    grad, x, weight, running_mean, running_var, mean, invstd, training, eps, wanted
):
    if not training:
        mean, invstd = accumulated(running_mean), (accumulated(running_var) + eps).rsqrt()
    total, moment, dweight, dbias = backward_reduce(
        grad, x, mean, invstd, weight, True, *wanted[1:]
    )
    counts = torch.tensor([count_of(x)], dtype=torch.int32)
    dx = backward_input(grad, x, mean, invstd, weight, total * training, moment * training, counts)
    return dx if wanted[0] else None, dweight, dbias


def no_reserve():
    return torch.empty(0, dtype=torch.uint8)


@kernel("cudnn_batch_norm")
def cudnn(x, weight, bias, running_mean, running_var, training, momentum, eps):
    require(x.dtype != torch.bfloat16, "cuDNN's batch norm takes no bf16")
    require(bias is not None, "cuDNN's batch norm needs a bias")
    require_one_dtype(weight, bias, running_mean, running_var)
    require_statistics(x, weight)
    y, mean, invstd = native(x, weight, bias, running_mean, running_var, training, momentum, eps)
    if not training:
        mean, invstd = weight.new_empty(0), weight.new_empty(0)
    return y, mean, invstd, no_reserve()


@kernel("cudnn_batch_norm_backward")
def cudnn_backward(x, grad, weight, running_mean, running_var, mean, invstd, eps, reserve):
    require(reserve.dtype == torch.uint8, "the reserve must be bytes")
    require_statistics(x, weight)
    return native_backward(grad, x, weight, None, None, mean, invstd, True, eps, [True] * 3)


@kernel("_batch_norm_with_update")
def with_update(x, weight, bias, running_mean, running_var, momentum, eps):
    """Only exported and compiled graphs call it."""
    return *native(x, weight, bias, running_mean, running_var, True, momentum, eps), no_reserve()


@kernel("batch_norm_backward")
def with_update_backward(*args):
    return native_backward(*args[:-1])


@composite("batch_norm")
def choose(x, weight, bias, running_mean, running_var, training, momentum, eps, cudnn_enabled):
    is_affine = weight is not None and bias is not None
    fits = is_affine and x.dtype != torch.bfloat16 and weight.dtype == accumulator(x.dtype)
    run = (
        aten.cudnn_batch_norm if cudnn_enabled and fits and x.dim() > 2 else aten.native_batch_norm
    )
    return run(x, weight, bias, running_mean, running_var, training, momentum, eps)[0]
