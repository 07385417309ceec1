"""CUDA's autocast rules, for the operators that the tests' models use. The CPU's differ."""

from functools import partial

import torch

from standin.backend import NAME
from standin.kernels import device_kernel, is_on_device, operator
from standin.rnn_weights import Layout

KEY = "AutocastPrivateUse1"
IN_LOW_PRECISION = (
    "linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "einsum", "conv1d", "conv2d",
    "conv_transpose2d.input", "convolution", "scaled_dot_product_attention", "lstm_cell",
    "gru_cell", "_thnn_fused_lstm_cell", "_thnn_fused_gru_cell",
)  # fmt: skip
IN_FP32 = (
    "layer_norm", "native_layer_norm", "rms_norm", "group_norm", "nll_loss", "mse_loss", "exp",
    "log", "rsqrt", "pow.Tensor_Scalar", "logsumexp",
)  # fmt: skip
WITH_FP32_RESULT = ("softmax.int", "log_softmax.int")

OTHERS = torch.library.Library("_", "IMPL")
OTHERS.fallback(torch.library.fallthrough_kernel, KEY)


def switched_off():
    return torch._C._ExcludeDispatchKeyGuard(
        torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)
    )


def is_eligible(value):
    is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
    return is_float and is_on_device(value) and value.dtype != torch.float64


def cast(value, dtype):
    if isinstance(value, (list, tuple)):
        return [cast(item, dtype) for item in value]
    return value.to(dtype) if is_eligible(value) else value


def with_casts(op, dtype, *args, **kwargs):
    with switched_off():
        return op(*cast(args, dtype or torch.get_autocast_dtype(NAME)), **kwargs)


def with_fp32_result(op, x, dim, dtype=None):
    with switched_off():
        return op(x, dim, dtype or (torch.float32 if is_eligible(x) else None))


for names, dtype in ((IN_LOW_PRECISION, None), (IN_FP32, torch.float32)):
    for name in names:
        device_kernel(name, key=KEY)(partial(with_casts, operator(name), dtype))
for name in WITH_FP32_RESULT:
    device_kernel(name, key=KEY)(partial(with_fp32_result, operator(name)))


@device_kernel("_cudnn_rnn", key=KEY)
def recurrent(x, weights, per_layer, buffer, h, c, *settings):
    """The weights are copied into a new flat buffer, in fp16 whatever autocast's dtype is."""
    with switched_off():
        if is_eligible(weights[0]) and weights[0].dtype != torch.float16:
            buffer, weights = Layout(weights, per_layer).filled(weights, torch.float16)
        x, h, c = cast((x, h, c), torch.float16)
        return torch.ops.aten._cudnn_rnn(x, weights, per_layer, buffer, h, c, *settings)
