"""Two ways in which PyTorch chooses a device for the user."""

import pytest
import shardiff
import torch
from comparing import TESTED
from standin import DEVICE
from torch import nn


def test_a_default_device_that_is_first_set_inside_a_capture():
    torch.utils._device._device_constructors.cache_clear()
    model = nn.Linear(2, 2).to(DEVICE)
    with shardiff.capture(model, TESTED), DEVICE:
        model(torch.ones(1, 2))
        inside = torch.tensor([0.1]), torch.as_tensor([0.1])
    with DEVICE:
        after = torch.tensor([0.1]), torch.as_tensor([0.1])
    assert [t.device for t in inside + after] == [DEVICE] * 4


def test_a_default_device_that_was_set_before_a_capture():
    model = nn.Linear(2, 2).to(DEVICE)
    with DEVICE:
        torch.ones(1)
        with shardiff.capture(model, TESTED):
            assert model(torch.tensor([[0.1, 0.2]])).device == DEVICE


def test_data_parallel_over_several_devices_is_refused():
    """Hugging Face's Trainer wraps a model so, and multiplies the batch, when it sees two GPUs."""
    model = nn.DataParallel(nn.Linear(2, 2), [0])
    model.device_ids = [0, 1]
    with pytest.raises(Exception, match="CUDA_VISIBLE_DEVICES"), shardiff.capture(model, TESTED):
        model.module(torch.ones(1, 2, device=DEVICE))
