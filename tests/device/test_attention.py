"""CUDA's attention kernels, with and without their default arguments."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from comparing import (
    BF16,
    FP16,
    FP32,
    Around,
    assert_correct,
    assert_same_function,
    assert_same_on_both,
    cases,
    events,
    forward_only,
    on_cpu,
    on_device,
)
from standin import attention
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

BACKENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
}
HEADS, FEWER_HEADS, MORE_KEYS = (2, 4, 6, 8), (2, 2, 6, 8), (2, 4, 11, 8)
sdpa = F.scaled_dot_product_attention


def name_of(kernel):
    return f"_scaled_dot_product_{kernel}_attention"


def assert_kernel_is_right(kernel, attend, shapes=(HEADS,) * 3, dtype=BF16):
    reaches = [name_of(kernel), f"{name_of(kernel)}_backward"]
    forced = sdpa_kernel(BACKENDS[kernel])(attend)
    assert_same_function(attend, forced, *shapes, reaches=reaches, dtype=dtype)


@pytest.mark.parametrize("kernel", BACKENDS)
@pytest.mark.parametrize(
    "options",
    cases(
        defaults={},
        causal={"is_causal": True},
        scaled={"scale": 0.25},
        causal_and_scaled={"is_causal": True, "scale": 0.25},
    ),
)
def test_arguments(kernel, options):
    assert_kernel_is_right(kernel, partial(sdpa, **options))


def test_flash_with_no_scale():
    """scaled_dot_product_attention always gives it one."""
    flash = torch.ops.aten._scaled_dot_product_flash_attention
    assert_same_function(sdpa, lambda *qkv: flash(*qkv)[0], *[HEADS] * 3)


def test_flash_pads_its_heads():
    assert_kernel_is_right("flash", sdpa, [(2, 2, 6, 12)] * 3, FP16)


def test_efficient_in_fp32():
    assert_kernel_is_right("efficient", sdpa, dtype=FP32)


@pytest.mark.parametrize("kernel", ["flash", "cudnn"])
def test_grouped_queries(kernel):
    attend = partial(sdpa, is_causal=True, enable_gqa=True)
    assert_kernel_is_right(kernel, attend, [HEADS, FEWER_HEADS, FEWER_HEADS])


@pytest.mark.parametrize(
    ("kernel", "causal"), [("flash", False), ("efficient", True), ("cudnn", True)]
)
def test_more_keys_than_queries(kernel, causal):
    assert_kernel_is_right(kernel, partial(sdpa, is_causal=causal), [HEADS, MORE_KEYS, MORE_KEYS])


def padded(q, k, v, side):
    """With padding on the left, a causal query may see no key at all."""
    keys = torch.arange(6, device=q.device)
    mask = torch.stack([keys >= 0, keys < 4 if side == "right" else keys >= 2])
    return sdpa(q, k, v, mask[:, None, None].expand(2, 1, 6, 6).tril())


@pytest.mark.parametrize("kernel", ["efficient", "cudnn"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_padding(kernel, side):
    assert_kernel_is_right(kernel, partial(padded, side=side))


def test_a_learned_bias():
    assert_kernel_is_right("efficient", sdpa, [*[HEADS] * 3, (1, 4, 6, 6)])


def test_cudnn_with_a_log_sum_exp_of_three_dimensions():
    attention.CUDNN_SUMS["dimensions"] = 3
    assert_kernel_is_right("cudnn", partial(sdpa, is_causal=True, scale=0.25))


@pytest.mark.parametrize("kernel", BACKENDS)
def test_without_gradients(kernel):
    """Two of the kernels then return no log-sum-exp."""
    forced = sdpa_kernel(BACKENDS[kernel])(partial(sdpa))
    assert_same_function(sdpa, forced, *[HEADS] * 3, reaches=[name_of(kernel)], step=forward_only)


@pytest.mark.parametrize("kernel", BACKENDS)
def test_dropout_is_noticed(kernel):
    with sdpa_kernel(BACKENDS[kernel]):
        on_device(lambda: Around(partial(sdpa, dropout_p=0.5), *[HEADS] * 3))
    assert f"aten::{name_of(kernel)}" in [event["what"] for event in events("random")]


def test_the_math_fallback():
    on_cpu(lambda: Around(sdpa, *[HEADS] * 3))
    with sdpa_kernel(SDPBackend.MATH):
        on_device(lambda: Around(sdpa, *[HEADS] * 3), reaches=["bmm"])
    assert_correct()


@pytest.mark.parametrize("kernel", ["flash", "efficient"])
def test_pytorchs_encoder_layer(kernel):
    """With a padded batch it takes the efficient kernel, and otherwise flash."""
    padding = torch.arange(6) >= torch.tensor([[6], [4]]) if kernel == "efficient" else None
    make = partial(nn.TransformerEncoderLayer, 16, 2, 32, dropout=0.0, batch_first=True)
    assert_same_on_both(make, torch.randn(2, 6, 16), None, padding, reaches=[name_of(kernel)])
