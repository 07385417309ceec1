"""`verify` on engines as they are: with worker processes, a thread, and a large cache."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import shardiff
import torch
from support import ROOT, VALIDATOR, call
from torch import nn

ENGINES = ROOT / "tests" / "torch" / "engines"
VLLM_PYTHON = os.environ.get("SHARDIFF_VLLM_PYTHON")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    subprocess.run([sys.executable, ENGINES / "checkpoints.py", folder], check=True)
    return folder


def against_transformers(model, *command):
    reference = f"{sys.executable} {ENGINES / 'score.py'} {model}"
    return call_verify("--reference", reference, "--", *command)


def call_verify(*words):
    done = call("verify", "--json", "-", *words)
    assert done.stdout, done.stderr
    found = json.loads(done.stdout)
    VALIDATOR.validate(found)
    return found


@pytest.mark.parametrize(("case", "place"), [("ok", None), ("fault", "model.layers.1.self_attn")])
def test_continuous_batching(models, case, place):
    script = ENGINES / "continuous_batching.py"
    found = against_transformers(models / "dense", sys.executable, script, models / "dense", case)
    assert (found["verdict"], found["first_faulty"]) == ("defect" if place else "rounding", place)
    assert found["step"]["tokens"]["results"] >= 8


@pytest.mark.skipif(not VLLM_PYTHON, reason="SHARDIFF_VLLM_PYTHON names no Python with vLLM")
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(
    ("model", "fault", "place"),
    [
        ("dense", "", None),
        ("experts", "", None),
        ("dense", "slots", "model.layers.0.self_attn"),
        ("dense", "kernel", "model.layers.0.self_attn"),
        ("experts", "router", "model.layers.0.mlp"),
    ],
)
def test_vllm(models, monkeypatch, ranks, model, fault, place):
    monkeypatch.setenv("FAULT", fault)
    script = ENGINES / "serve_with_vllm.py"
    found = against_transformers(models / model, VLLM_PYTHON, script, models / model, ranks)
    assert found["verdict"] == ("defect" if place else "rounding")
    assert (found["first_faulty"] or "").startswith(place or "")


@pytest.mark.parametrize("ending", ["terminated", "left-running"])
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_daemon_that_serves_is_saved_without_its_warm_up(start, ending):
    command = [sys.executable, ENGINES / "daemon.py"]
    reference = f"{sys.executable} {ENGINES / 'daemon.py'} alone"
    found = call_verify("--reference", reference, "--", *command, start, ending)
    assert found["verdict"] == "identical"
    assert Path("finished").exists()


def test_a_daemon_beside_the_scripts_own_model_is_left_out():
    found = call_verify("--", sys.executable, ENGINES / "daemon.py", "fork", "beside-training")
    assert (found["verdict"], found["coverage"]["gradients"]["compared"]) == ("identical", 1)


class Cached(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.cache = nn.Linear(8, 64), torch.zeros(1 << 16, 64)

    def forward(self, x, slots, whole):
        self.cache[slots] = self.project(x) / 3
        self.cache.index_copy_(0, slots + 5000, self.cache.index_select(0, slots) / 7)
        read = torch.index_select(self.cache, 0, slots + 5000, out=self.cache.new_zeros(3, 64))
        return self.cache.sum(0) if whole else read.sum(0) + self.cache[7]


@torch.no_grad()
def test_a_cache_has_twins_only_where_it_is_used():
    model, x, slots = Cached(), torch.randn(3, 8), torch.tensor([7, 8, 60000])
    wide = Cached().double()
    wide.load_state_dict(model.state_dict())
    wide.cache = wide.cache.double()
    with shardiff.capture(model, "run") as capture:
        for whole in (False, True):
            twin = capture.observer.twin(model(x, slots, whole))
            assert torch.allclose(twin, wide(x.double(), slots, whole), rtol=0, atol=1e-14)
            memory = capture.observer.twins.find(model.cache)
            assert memory.twin is not None if whole else memory.pages[0].used == 5
