"""Convolutions through their modules, and CUDA's own operators for them called directly."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from comparing import assert_same_function, assert_same_on_both, cases, forward_only
from torch import nn

aten = torch.ops.aten
IMAGES = (2, 4, 6, 6)
FLAGS = False, False, True  # benchmark, deterministic, allow_tf32


@pytest.mark.parametrize(
    "layer",
    cases(
        defaults=partial(nn.Conv2d, 4, 4, 3),
        every_option=partial(nn.Conv2d, 4, 4, 3, 2, 2, 2, groups=2, bias=False),
        transposed=partial(nn.ConvTranspose2d, 4, 4, 3, 2, 1, 1),
        channels_last=lambda: nn.Conv2d(4, 4, 3).to(memory_format=torch.channels_last),
    ),
)
def test_layers(layer):
    assert_same_on_both(
        lambda: nn.Sequential(nn.Conv2d(4, 4, 1), layer()),
        torch.randn(IMAGES),
        reaches=["convolution", "convolution_backward"],
    )


@pytest.mark.parametrize("sizes", cases(plain=(0, 1, 1, 1), every_option=(2, 2, 2, 2)))
def test_cudnn_convolution(sizes):
    padding, stride, dilation, groups = sizes
    pairs = [padding] * 2, [stride] * 2, [dilation] * 2
    assert_same_function(
        lambda x, w: F.conv2d(x, w, None, stride, padding, dilation, groups),
        lambda x, w: aten.cudnn_convolution(x, w, *pairs, groups, *FLAGS),
        IMAGES,
        (4, 4 // groups, 3, 3),
    )


def test_cudnn_convolution_transpose():
    assert_same_function(
        lambda x, w: F.conv_transpose2d(x, w, None, 2, 1, 1),
        lambda x, w: aten.cudnn_convolution_transpose(
            x, w, *[[1, 1]] * 2, [2, 2], [1, 1], 1, *FLAGS
        ),
        IMAGES,
        (4, 4, 3, 3),
    )


@pytest.mark.parametrize(
    "pair",
    cases(
        with_relu=(
            lambda x, w, b: F.conv2d(x, w, b, groups=4).relu(),
            lambda x, w, b: aten.cudnn_convolution_relu(x, w, b, [1, 1], [0, 0], [1, 1], 4),
        ),
        depthwise=(
            lambda x, w, b: F.conv2d(x, w, b, groups=4),
            lambda x, w, b: aten._conv_depthwise2d(x, w, [3, 3], b, [1, 1], [0, 0], [1, 1]),
        ),
    ),
)
def test_forward_kernels(pair):
    assert_same_function(*pair, IMAGES, (4, 1, 3, 3), (4,), step=forward_only)
