"""Faults that are planted on the device's side. All are far smaller than bf16's rounding."""

from functools import partial

from comparing import FP32, assert_defect, on_cpu, on_device
from models import HEADS, WIDTH, ConvNet, Recurrent, Transformer, images, padded_tokens
from torch import nn
from training import train


def assert_found(make, batch, plant, place, cause=None, **options):
    def faulty():
        model = make()
        plant(model)
        return model

    on_cpu(make, *batch, step=train, **options)
    on_device(faulty, *batch, step=train, **options)
    assert_defect(place, cause)


def test_another_attention_scale():
    def plant(model):
        model.block.options = {"scale": 1.001 * (WIDTH / HEADS) ** -0.5}

    assert_found(Transformer, [padded_tokens()], plant, "block")


def test_an_rms_norm_that_is_left_with_its_default_epsilon():
    def plant(model):
        model.block.norm1.eps = None

    assert_found(Transformer, [padded_tokens()], plant, "block.norm1", "wrong-epsilon")


def test_another_epsilon_in_cudnns_batch_norm():
    def plant(model):
        model.norm.eps = 2e-5

    assert_found(ConvNet, images(), plant, "norm", dtype=FP32)


def test_a_scaled_gradient_of_an_lstm():
    def plant(model):
        def scale(module, _, outputs):
            return outputs[0] * 1.0001 - outputs[0].detach() * 0.0001, outputs[1]

        model.rnn.register_forward_hook(scale)

    assert_found(partial(Recurrent, nn.LSTM), [padded_tokens()], plant, None)


def test_another_weight_decay_in_fused_adamw():
    on_cpu(Transformer, padded_tokens(), step=train)
    on_device(Transformer, padded_tokens(), step=partial(train, fused=True, weight_decay=0.011))
    assert_defect()
