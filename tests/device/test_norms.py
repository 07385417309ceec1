"""RMS, layer and batch norms, as CUDA runs them."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from comparing import BF16, FP16, FP32, assert_same_function, assert_same_on_both, cases
from torch import nn

FUSED = ["_fused_rms_norm", "_fused_rms_norm_backward"]
CUDNN = ["cudnn_batch_norm", "cudnn_batch_norm_backward"]
NATIVE = ["native_batch_norm", "native_batch_norm_backward"]


def after_a_layer(norm):
    return lambda: nn.Sequential(nn.Linear(16, 16), norm())


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=["bf16", "fp32"])
@pytest.mark.parametrize("options", cases(defaults={}, eps={"eps": 1e-5}))
def test_rms_norm(options, dtype):
    make = after_a_layer(partial(nn.RMSNorm, 16, **options))
    assert_same_on_both(make, torch.randn(2, 4, 16), dtype=dtype, reaches=FUSED)


@pytest.mark.parametrize(
    "norm",
    cases(
        no_weight=partial(nn.RMSNorm, 16, elementwise_affine=False),
        two_dimensions=partial(nn.RMSNorm, (4, 16), 1e-5),
    ),
)
def test_other_rms_norms(norm):
    assert_same_on_both(after_a_layer(norm), torch.randn(2, 4, 16), dtype=FP16, reaches=FUSED)


def test_rms_norm_in_inference_mode():
    """With autograd off, the operator reaches a capture whole on the CPU too."""
    step = torch.inference_mode()(lambda model, x: model(x))
    assert_same_on_both(after_a_layer(partial(nn.RMSNorm, 16)), torch.randn(4, 16), step=step)


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
def test_rms_norm_with_a_weight_of_another_dtype():
    """PyTorch then leaves the fused kernel, and its epsilon must stay the same."""
    assert_same_function(
        lambda x, weight: F.rms_norm(x, [16], weight),
        lambda x, weight: F.rms_norm(x, [16], weight.float()),
        (4, 16),
        (16,),
    )


@pytest.mark.parametrize(
    "options", cases(defaults={}, no_bias={"bias": False}, bare={"elementwise_affine": False})
)
def test_layer_norm(options):
    make = after_a_layer(partial(nn.LayerNorm, 16, **options))
    assert_same_on_both(make, torch.randn(2, 4, 16), reaches=["native_layer_norm_backward"])


def with_batch_norm(training=True, **options):
    layers = nn.Conv2d(2, 4, 3, bias=False), nn.BatchNorm2d(4, **options)
    return nn.Sequential(*layers).train(training)


@pytest.mark.parametrize(
    ("options", "dtype", "reaches"),
    [
        pytest.param({}, FP32, CUDNN, id="cudnn"),
        pytest.param({"eps": 1e-3, "momentum": None}, FP32, CUDNN, id="cudnn-cumulative"),
        pytest.param({"track_running_stats": False}, FP32, CUDNN, id="cudnn-no-statistics"),
        pytest.param({"training": False}, FP32, [CUDNN[0], NATIVE[1]], id="cudnn-frozen"),
        pytest.param({}, BF16, NATIVE, id="bf16"),
        pytest.param({"training": False}, BF16, NATIVE, id="bf16-frozen"),
        pytest.param({"affine": False}, FP32, NATIVE, id="no-weights"),
    ],
)
def test_batch_norm(options, dtype, reaches):
    make = partial(with_batch_norm, **options)
    assert_same_on_both(make, torch.randn(4, 2, 6, 6), dtype=dtype, reaches=reaches)


class ExportedBatchNorm(nn.BatchNorm2d):
    def forward(self, x):
        tensors = x, self.weight, self.bias, self.running_mean, self.running_var
        if x.is_cpu:
            return torch.native_batch_norm(*tensors, True, self.momentum, self.eps)[0]
        return torch.ops.aten._batch_norm_with_update(*tensors, self.momentum, self.eps)[0]


def test_batch_norm_with_update():
    assert_same_on_both(
        lambda: nn.Sequential(nn.Conv2d(2, 4, 3, bias=False), ExportedBatchNorm(4)),
        torch.randn(4, 2, 6, 6),
        reaches=["_batch_norm_with_update", "batch_norm_backward"],
    )
