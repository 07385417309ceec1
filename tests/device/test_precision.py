"""Softmaxes and products that widen their result, and dropout."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from comparing import FP16, assert_same_function, assert_same_on_both, cases, forward_only
from torch import nn


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize("options", cases(defaults={}, half_to_float={"dtype": torch.float32}))
def test_softmax(name, options):
    function = partial(getattr(F, name), dim=-1, **options)
    reaches = [f"_{name}", f"_{name}_backward_data"]
    assert_same_function(function, function, (4, 8), dtype=FP16, reaches=reaches)


@pytest.mark.parametrize(
    ("name", "shapes", "options"),
    [
        pytest.param("mm", [(4, 8), (8, 4)], {}, id="mm"),
        pytest.param("bmm", [(2, 4, 8), (2, 8, 4)], {}, id="bmm"),
        pytest.param("addmm", [(4, 4), (4, 8), (8, 4)], {}, id="addmm"),
        pytest.param("addmm", [(4, 4), (4, 8), (8, 4)], {"beta": 2, "alpha": 0.5}, id="scaled"),
        pytest.param("baddbmm", [(2, 4, 4), (2, 4, 8), (2, 8, 4)], {}, id="baddbmm"),
    ],
)
def test_products_with_out_dtype(name, shapes, options):
    product = partial(getattr(torch, name), **options)
    assert_same_function(
        lambda *tensors: product(*(t.float() for t in tensors)),
        partial(product, out_dtype=torch.float32),
        *shapes,
        step=forward_only,
    )


@pytest.mark.parametrize("options", cases(defaults={}, a_tenth={"p": 0.1}))
def test_dropout_keeps_its_twin(options):
    """Both sides draw the same mask, since the device uses the CPU's generator."""
    assert_same_on_both(
        lambda: nn.Sequential(nn.Linear(8, 8), nn.Dropout(**options), nn.Linear(8, 8)),
        torch.randn(4, 8),
        reaches=["native_dropout", "native_dropout_backward"],
        is_random=True,
    )


@pytest.mark.parametrize(
    "function",
    cases(
        zero=partial(F.dropout, p=0.0),
        evaluation=partial(F.dropout, training=False),
        kernel_with_zero=lambda x: torch.native_dropout(x, 0.0, True)[0],
        kernel_in_evaluation=lambda x: torch.native_dropout(x, 0.5, False)[0],
    ),
)
def test_dropout_that_is_off_is_not_random(function):
    assert_same_function(torch.clone, function, (4, 8))
