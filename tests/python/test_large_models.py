"""What lets a large model fit: --layers, a budget for whole tensors, and work in pieces."""

import json
import sys
from pathlib import Path

import pytest
import shardiff
import torch
from shardiff.record import layers, room
from shardiff.record.flat_buffers import Run, find_runs
from shardiff.shadow import flex
from support import PASSES, ROOT, call, report
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

STACKS = ROOT / "tests" / "torch" / "scripts" / "stacks.py"


def test_layers_builds_only_the_first_blocks_and_one_of_each_kind():
    done = call("verify", "--layers", 2, "--json", "-", "--", sys.executable, STACKS)
    assert done.returncode == 0, done.stderr + done.stdout
    assert json.loads(Path("built.json").read_text()) == {
        "comprehension": ["0", "1"],
        "appended": ["0", "1", "4"],
        "sequential": ["0", "1"],
        "by_name": ["0", "1"],
        "wrapped": ["0", "1", "3"],
        "encoder.layers": ["0", "1"],
        "gemma.model.layers": ["0", "1", "3"],
        "experts": 4,
        "allocated": 15,
        "places": [-1, 0, 1, 4],
    }
    adjusted = {each["what"]: each["detail"] for each in json.loads(done.stdout)["adjusted"]}
    assert "appended has only blocks 0, 1, 4 of its 7" in adjusted["layers"]


def test_a_capture_that_cannot_fit_is_refused_with_the_flag_that_would(monkeypatch):
    model = nn.ModuleList(nn.Linear(100, 100, bias=False) for _ in range(20))
    monkeypatch.setattr(room, "free_host_bytes", lambda: 2_000_000)
    assert "--layers 3," in room.lack_of_room(model, 4).remedy
    assert room.lack_of_room(model, 1) is None


class Lossy(nn.Linear):
    def forward(self, x):
        return nn.functional.linear(x.bfloat16().float(), self.weight, self.bias)


@pytest.mark.parametrize("last", [nn.Linear, Lossy])
def test_past_the_budget_a_layer_is_sampled_and_still_judged(monkeypatch, last):
    monkeypatch.setattr(layers, "WHOLE_BYTES", 1 << 20)
    for folder, kind in (("full", nn.Linear), ("sharded", last)):
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(128, 128) for _ in range(8)))
        model.add_module("last", kind(128, 128))
        with shardiff.capture(model, folder):
            model(torch.randn(100, 128)).square().sum().backward()
    found = report("check", "full", "sharded")
    assert (found["verdict"] in PASSES) == (last is nn.Linear)
    assert Path("full/rank0.safetensors").stat().st_size < 2 << 20
    assert "only a sample of each kind" in " ".join(found["notes"])
    assert report("check", "full")["verdict"] == "inconclusive"


def test_a_narrow_head_takes_little_of_the_budget(monkeypatch):
    monkeypatch.setattr(layers, "WHOLE_BYTES", 1 << 20)
    model = nn.Sequential(nn.Linear(128, 1))
    with shardiff.capture(model, "full"):
        model(torch.randn(100, 128)).square().sum().backward()
    assert report("check", "full")["verdict"] in PASSES


def test_parameters_are_found_past_long_padding_in_a_flat_buffer():
    first, second, gap = torch.arange(1.0, 6), torch.tensor([0.0, 0, 7, 8]), 1_000_000
    flat = torch.cat([first, torch.zeros(gap), second, torch.zeros(gap)])
    assert find_runs(flat, [first, second]) == [Run(0, 0, 0, 5), Run(1, 0, 5 + gap, 4)]


class Flexible(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Parameter(torch.randn(1, n, 16, 16)) for n in (4, 2, 2))

    def forward(self):
        mask = create_block_mask(lambda _b, h, q, k: k <= q + h, 1, 4, 16, 16, "cpu")
        return flex_attention(
            *(each.tanh() for each in (self.q, self.k, self.v)),
            lambda score, _b, h, q, k: score + h * (q - k) / 8,
            mask,
            enable_gqa=True,
        )


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_is_the_same_in_pieces(monkeypatch):
    # PyTorch refuses its backward pass on a CPU only because Inductor has none there.
    monkeypatch.setattr(torch.nn.attention.flex_attention, "_validate_device", lambda *_: None)
    model = Flexible()
    for folder, scores in (("full", 1 << 24), ("sharded", 1)):
        monkeypatch.setattr(flex, "SCORES_AT_ONCE", scores)
        model.zero_grad()
        with shardiff.capture(model, folder):
            model().pow(3).sum().backward()
    found = report("check", "full", "sharded", "--allow", "eager")
    assert found["verdict"] in PASSES
    assert found["coverage"]["gradients"]["compared"] == 3


def test_doctor_makes_a_capture_with_the_python_that_it_is_given():
    checks = json.loads(call("doctor", "--from-python", sys.executable, "--json", "-").stdout)[
        "checks"
    ]
    found = {each["name"]: each for each in checks}
    assert found["torch"]["detail"].startswith(torch.__version__.partition("+")[0])
    assert found["capture"]["status"] == "ok"
