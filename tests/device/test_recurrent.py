"""LSTMs, GRUs and plain RNNs: through cuDNN, and through CUDA's fused cells."""

import warnings
from functools import partial

import pytest
import torch
from comparing import (
    BF16,
    FP16,
    FP32,
    assert_same_function,
    assert_same_on_both,
    backward_pass,
    cases,
    events,
    loss_of,
    on_device,
)
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

CUDNN = ["_cudnn_rnn", "_cudnn_rnn_backward"]
CELLS = {
    "LSTM": ["_thnn_fused_lstm_cell", "_thnn_fused_lstm_cell_backward_impl"],
    "GRU": ["_thnn_fused_gru_cell", "_thnn_fused_gru_cell_backward"],
}
DEEP = {"num_layers": 2, "bidirectional": True, "batch_first": True}


class Network(nn.Module):
    """The layer in front makes the input need a gradient. `call` runs the recurrent one."""

    def __init__(self, kind, call=None, **options):
        super().__init__()
        self.before, self.rnn = nn.Linear(6, 6), getattr(nn, kind)(6, 8, **options)
        self.call = call or (lambda rnn, x: rnn(x))

    def forward(self, x):
        return self.call(self.rnn, self.before(x))


def assert_right(kind, call=None, dtype=FP32, reaches=CUDNN, step=backward_pass, **options):
    make = partial(Network, kind, call, **options)
    assert_same_on_both(make, torch.randn(4, 3, 6), dtype=dtype, reaches=reaches, step=step)


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN"])
@pytest.mark.parametrize("options", cases(defaults={}, deep=DEEP, no_bias={"bias": False}))
def test_cudnn(kind, options):
    assert_right(kind, **options)


def test_relu():
    assert_right("RNN", nonlinearity="relu")


@pytest.mark.parametrize("bias", [True, False], ids=["bias", "no_bias"])
def test_projections(bias):
    assert_right("LSTM", proj_size=4, bias=bias, **DEEP)


@pytest.mark.parametrize("dtype", [FP16, BF16], ids=["fp16", "bf16"])
def test_half_precision(dtype):
    """In bf16 the weights are not in one buffer, so the kernel makes and returns one."""
    assert_right("LSTM", dtype=dtype, num_layers=2)


def packed(rnn, x):
    y, state = rnn(pack_padded_sequence(x, [2, 4, 3], enforce_sorted=False))
    return y.data, state


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_packed_sequences(kind):
    assert_right(kind, packed, num_layers=2, bidirectional=True)


@pytest.mark.parametrize(
    "call",
    cases(
        only_the_output=lambda rnn, x: rnn(x)[0],
        only_the_last_state=lambda rnn, x: rnn(x)[1][0],
        only_the_cell=lambda rnn, x: rnn(x)[1][1],
        a_carried_state=lambda rnn, x: rnn(x[2:], rnn(x[:2])[1]),
        frozen_weights=lambda rnn, x: rnn.requires_grad_(False)(x),
    ),
)
def test_gradients_that_are_given_and_wanted(call):
    assert_right("LSTM", call)


def test_two_backward_passes():
    def step(model, x):
        loss = loss_of(model(x))
        loss.backward(retain_graph=True)
        loss.backward()

    assert_right("GRU", step=step)


def test_evaluation_with_dropout_is_not_random():
    step = torch.no_grad()(lambda model, x: model.eval()(x))
    assert_right("LSTM", step=step, reaches=CUDNN[:1], num_layers=2, dropout=0.5)


def test_flattening_inside_the_capture():
    """Many models call this in forward. It moves the weights, which an update has given twins."""

    def call(rnn, x):
        rnn.flatten_parameters()
        return rnn(x)

    def step(model, x):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(2):
            backward_pass(model, x)
            optimizer.step()
            optimizer.zero_grad()

    assert_right("LSTM", call, step=step)


def test_a_capture_does_not_warn_of_weights_that_are_in_one_buffer():
    """The advice would be to call flatten_parameters, which has been called."""
    with warnings.catch_warnings(record=True) as given:
        warnings.simplefilter("always")
        on_device(partial(Network, "LSTM"), torch.randn(4, 3, 6), dtype=FP32)
    assert not [warning for warning in given if "contiguous chunk" in str(warning.message)]


def test_dropout_is_noticed():
    on_device(partial(Network, "LSTM", num_layers=2, dropout=0.5), torch.randn(4, 3, 6))
    assert "aten::_cudnn_rnn" in [event["what"] for event in events("random")]


@pytest.mark.parametrize("kind", CELLS)
@pytest.mark.parametrize("options", cases(defaults={}, no_bias={"bias": False}))
def test_cells(kind, options):
    def call(cell, x):
        return cell(x[1], cell(x[0]))

    assert_right(f"{kind}Cell", call, BF16, CELLS[kind], **options)


def test_cudnns_ctc_loss():
    """F.ctc_loss takes it for fp32, inputs of one length, and int32 targets on the CPU."""
    given = torch.tensor([1, 2, 3, 1, 1], dtype=torch.int32), [6, 6], [3, 2]
    assert_same_function(
        lambda x: nn.functional.ctc_loss(x.log_softmax(2), *given, reduction="none"),
        lambda x: torch._cudnn_ctc_loss(x.log_softmax(2), *given, 0, True, False)[0],
        (6, 2, 4),
        dtype=FP32,
    )


@pytest.mark.parametrize("kind", CELLS)
def test_without_cudnn(kind):
    torch.backends.cudnn.enabled = False
    assert_right(kind, reaches=CELLS[kind])
