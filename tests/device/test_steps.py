"""Whole training steps on the device, against the same on the CPU."""

from functools import partial

import pytest
import torch
from comparing import (
    BF16,
    FP16,
    FP32,
    assert_correct,
    assert_same_on_both,
    cases,
    on_cpu,
    on_device,
)
from models import ConvNet, Recurrent, Transformer, images, padded_tokens
from torch import nn
from training import train

FLASH, EFFICIENT = (f"_scaled_dot_product_{k}_attention_backward" for k in ("flash", "efficient"))
UNSCALE = ["_amp_foreach_non_finite_check_and_unscale_", "_amp_update_scale_"]


def assert_step(make, batch, dtype, reaches, **options):
    step = partial(train, **options)
    assert_same_on_both(make, *batch, dtype=dtype, reaches=reaches, step=step)


@pytest.mark.parametrize(
    ("dtype", "reaches", "options"),
    [
        pytest.param(BF16, [], {"clip": 0.1, "steps": 2}, id="foreach-clipped-twice"),
        pytest.param(BF16, ["_fused_adamw_"], {"fused": True}, id="fused"),
        pytest.param(
            FP32,
            ["_fused_adamw_"],
            {"fused": True, "amsgrad": True, "maximize": True, "weight_decay": 0.5},
            id="fused-every-option",
        ),
        pytest.param(FP32, [], {"autocast": BF16, "clip": 0.1}, id="autocast"),
        pytest.param(FP32, UNSCALE, {"autocast": FP16, "scaled": True, "clip": 0.1}, id="scaled"),
        pytest.param(
            FP32,
            [*UNSCALE, "_fused_adamw_"],
            {"autocast": FP16, "scaled": True, "fused": True},
            id="scaled-and-fused",
        ),
    ],
)
def test_a_transformer_with_a_padded_batch(dtype, reaches, options):
    reaches = [EFFICIENT, "_fused_rms_norm_backward", *reaches]
    assert_step(Transformer, [padded_tokens()], dtype, reaches, **options)


def test_a_causal_transformer():
    assert_step(partial(Transformer, masks_padding=False), [padded_tokens()], BF16, [FLASH])


@pytest.mark.parametrize("reentrant", cases(reentrant=True, by_hooks=False))
def test_checkpointing(reentrant):
    """The forward pass is then repeated on the device's backward thread."""
    options = {"dtype": FP32, "step": partial(train, autocast=BF16)}
    on_cpu(Transformer, padded_tokens(), **options)
    on_device(partial(Transformer, reentrant=reentrant), padded_tokens(), **options)
    assert_correct()


def test_a_learning_rate_on_the_device():
    def step(model, tokens):
        lr = 2**-6 if tokens.is_cpu else torch.tensor(2**-6, device=tokens.device)
        train(model, tokens, lr=lr, fused=True)

    assert_same_on_both(Transformer, padded_tokens(), dtype=FP32, step=step)


@pytest.mark.parametrize(
    ("dtype", "norm", "options"),
    [
        pytest.param(FP32, "cudnn_batch_norm", {}, id="fp32"),
        pytest.param(BF16, "native_batch_norm", {"fused": True}, id="bf16"),
        pytest.param(FP32, "cudnn_batch_norm", {"autocast": FP16, "scaled": True}, id="autocast"),
    ],
)
def test_a_conv_net(dtype, norm, options):
    assert_step(ConvNet, images(), dtype, ["convolution_backward", f"{norm}_backward"], **options)


@pytest.mark.parametrize(
    ("kind", "packs", "options"),
    [
        pytest.param(nn.LSTM, False, {"clip": 0.1, "steps": 2}, id="lstm-clipped-twice"),
        pytest.param(nn.GRU, True, {"fused": True}, id="gru-packed-and-fused"),
    ],
)
def test_a_recurrent_model(kind, packs, options):
    make = partial(Recurrent, kind, packs)
    assert_step(make, [padded_tokens()], FP32, ["_cudnn_rnn_backward"], **options)


def test_an_lstm_under_autocast():
    """Autocast then copies the weights into a flat buffer of fp16."""
    torch.backends.mkldnn.enabled = False  # it has no fp16 on most CPUs
    make, reaches = partial(Recurrent, nn.LSTM), ["_cudnn_rnn_backward"]
    assert_step(make, [padded_tokens()], FP32, reaches, autocast=FP16, scaled=True)
