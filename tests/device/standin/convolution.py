"""CUDA's convolutions. nn.Conv2d reaches them inside aten::convolution, unseen by a capture."""

import torch

from standin.kernels import kernel, require_one_dtype


@kernel("cudnn_convolution")
def forward(x, weight, padding, stride, dilation, groups, *_):
    require_one_dtype(x, weight)
    no_padding = [0] * len(padding)
    return torch.convolution(x, weight, None, stride, padding, dilation, False, no_padding, groups)


@kernel("cudnn_convolution_transpose")
def transposed(x, weight, padding, extra, stride, dilation, groups, *_):
    require_one_dtype(x, weight)
    return torch.convolution(x, weight, None, stride, padding, dilation, True, extra, groups)


@kernel("cudnn_convolution_relu")
def with_relu(x, weight, bias, stride, padding, dilation, groups):
    require_one_dtype(x, weight, bias)
    return torch.conv2d(x, weight, bias, stride, padding, dilation, groups).relu()


@kernel("_conv_depthwise2d")
def depthwise(x, weight, size, bias, stride, padding, dilation):
    require_one_dtype(x, weight, bias)
    return torch.conv2d(x, weight, bias, stride, padding, dilation, x.shape[1])
