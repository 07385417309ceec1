"""What a device's memory can do that the CPU's does not: run out, and be used out of order."""

import subprocess
import sys
from pathlib import Path

import pytest
import shardiff
import torch
from comparing import (
    TESTED,
    Around,
    assert_same_function,
    checked,
    events,
    forward_only,
    on_cpu,
    on_device,
)
from shardiff.shadow import parking
from standin import DEVICE, NAME, probes


def test_no_memory_for_a_twin_is_not_blamed_on_the_operator():
    """The capture may raise the error, or report it. It may not give a verdict without it."""
    on_cpu(lambda: Around(torch.sin, (4, 8)))
    try:
        with probes.no_memory_for("aten::sin", torch.float64):
            on_device(lambda: Around(torch.sin, (4, 8)))
    except torch.OutOfMemoryError:
        return
    assert "memory" in str(checked("inconclusive")["missing"])


def test_the_models_own_shortage_is_raised():
    with probes.no_memory_for("aten::sin", torch.bfloat16), pytest.raises(torch.OutOfMemoryError):
        on_device(lambda: Around(torch.sin, (4, 8)))


def test_a_twin_is_kept_for_another_stream_as_its_tensor_is():
    """Otherwise its memory could be used again while that stream still reads it."""
    stream = torch.Stream(DEVICE)

    def hand_over(x):
        x.record_stream(stream)
        return x

    assert_same_function(torch.clone, hand_over, (4, 8))
    recorded = {(dtype, stream) for dtype, _, stream in probes.RECORDED_STREAMS}
    assert recorded == {(torch.bfloat16, stream), (torch.float64, stream)}


@pytest.mark.parametrize("precaution", ["none", "record_stream", "keep"])
def test_a_tensor_that_is_freed_while_another_stream_reads_it(precaution):
    """The watch is told of the streams directly, since only CUDA's and the CPU's are patched."""
    model, x = torch.nn.Linear(8, 8).to(DEVICE), torch.randn(4, 8).to(DEVICE)
    with shardiff.capture(model, TESTED) as capture, torch.no_grad():
        streams = capture.observer.operands.streams
        kept = [model(x).sin()]
        streams.note_wait()
        streams.note_switch(x.device.type, "side", is_default=False)
        kept[0].sum()
        if precaution == "record_stream":
            kept[0].record_stream(torch.Stream(DEVICE))
        streams.note_switch(x.device.type, "default", is_default=True)
        if precaution != "keep":
            kept.clear()
        x.cos()
    assert len(events("early-write")) == (precaution == "none")


@pytest.mark.parametrize("into_a_buffer", [False, True], ids=["to", "copy_"])
def test_offloading_without_blocking(into_a_buffer):
    """The bytes arrive after the operator has returned, which is no raw write."""

    def offload(x):
        if into_a_buffer:
            copy = torch.zeros(x.shape, dtype=x.dtype).copy_(x, non_blocking=True)
        else:
            copy = x.to("cpu", non_blocking=True)
        getattr(torch, NAME).synchronize()
        return copy * 3

    assert_same_function(lambda x: x * 3, offload, (4, 8), step=forward_only)


def test_two_layers_of_llama_8b_with_adamw_fit_in_40_gb():
    script = Path(__file__).with_name("peak_memory.py")
    printed = subprocess.check_output([sys.executable, script], text=True)
    plain, captured = (float(line.split()[1]) for line in printed.splitlines())
    assert plain < captured <= 40


def test_twins_that_wait_on_the_host_give_the_same_step(monkeypatch):
    monkeypatch.setattr(parking, "RESIDENT_BYTES", 1024)

    def loss(x):
        targets = torch.arange(len(x), device=x.device) % 7
        return torch.nn.functional.cross_entropy((x.sin() * x).float(), targets)[None]

    assert_same_function(loss, loss, (64, 40))
