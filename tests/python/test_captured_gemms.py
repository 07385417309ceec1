"""From two captures to their GEMMs' algorithms. The cuda backend is tests/stand_in, and no GPU."""

import json
import os
from pathlib import Path

import pytest
import shardiff
import torch
import torch.distributed as dist
from support import DATA, call, on_ranks, refusal, report
from torch import nn

TOKENS, WIDTH, HIDDEN = 16, 200, 64  # the stand-in splits k for half of HIDDEN, and not for all
LOG_LINE = (
    "[2026-01-02 03:04:05][cublasLt][1][Trace][cublasLtMatmul] "
    "A=0X1 Adesc=[type=R_32F rows={k} cols=200 ld={k}] "
    "B=0X2 Bdesc=[type=R_32F rows={k} cols=16 ld={k}] "
    "C=0X0 Cdesc=[type=R_32F rows=200 cols=16 ld=200] "
    "D=0X3 Ddesc=[type=R_32F rows=200 cols=16 ld=200] "
    "computeDesc=[computeType=COMPUTE_32F scaleType=R_32F transa=OP_T] algo=[algoId={id}] "
    "workSpace=0X0 workSpaceSizeInBytes=0 beta=0 outOfPlace=1 stream=0X0\n"
)


class Block(nn.Module):
    def __init__(self, rank, world):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, HIDDEN, False), nn.Linear(HIDDEN, WIDTH, False)
        self.up.weight = nn.Parameter(self.up.weight.chunk(world)[rank].clone())
        self.down.weight = nn.Parameter(self.down.weight.chunk(world, 1)[rank].clone())

    def forward(self, x):
        y = self.down(self.up(x).relu())
        if dist.is_initialized():
            dist.all_reduce(y)
        return y


def capture(folder, dtype, rank=0, world=1):
    torch.manual_seed(0)
    model = nn.Sequential(Block(rank, world), Block(rank, world)).to(dtype)
    with shardiff.capture(model, folder), torch.no_grad():
        model(torch.randint(-2, 3, (TOKENS, WIDTH)).to(dtype))


def capture_both(dtype=torch.bfloat16):
    capture("full", dtype)
    on_ranks(lambda rank: capture("sharded", dtype, rank, 2))


def answers_of(*flags):
    answers = report("algos", "full", "sharded", *flags)["answers"]
    assert [(each["layers"], each["shapes"][:2]) for each in answers] == [
        (["0.up", "1.up"], ["16x64x200", "16x32x200"]),
        (["0.down", "1.down"], ["16x200x64", "16x200x32"]),
    ]
    assert [each["split_sum"] for each in answers] == [False, True]
    return answers


@pytest.mark.parametrize("backend", ["cpu", "sim:h100"])
def test_layers_with_equal_shapes_are_studied_once(backend):
    capture_both()
    answers_of("--backend", backend)
    assert "*.up" in call("algos", "full", "sharded", "--backend", backend).stdout


@pytest.mark.skipif("SHARDIFF_STAND_IN" not in os.environ, reason="this build has no CUDA backend")
def test_a_layer_that_changes_class_gets_its_pin(monkeypatch):
    capture_both()
    for name in ("libcuda.so.1", "libcublasLt.so.13", "libcublas.so.13"):
        Path(name).symlink_to(os.environ["SHARDIFF_STAND_IN"])
    monkeypatch.setenv("LD_LIBRARY_PATH", str(Path.cwd()))
    up, _ = answers_of("--backend", "cuda", "--budget", 600)
    assert not up["same_class"]
    assert up["algo"].startswith("forward:16x32x200@")


def test_it_resumes():
    capture_both()
    flags = "--backend", "cpu", "--dir", "results"
    answers_of(*flags)
    results = Path("results/results.jsonl")
    first = json.loads(results.read_text().splitlines()[0])
    first["answers"][0]["text"] = "kept"
    results.write_text(json.dumps(first) + '\n{"cut sh')
    assert answers_of(*flags)[0]["text"] == "kept"
    assert "another sweep" in refusal("algos", "full", "sharded", *flags, "--budget", 1)


def test_the_steps_report_has_the_command_and_the_logged_algorithms():
    for folder, world in (("full", 1), ("sharded", 2)):

        def main(rank, folder=folder, world=world):
            torch.manual_seed(0)
            model = Block(rank, world)
            model.up = nn.Identity()
            with shardiff.capture(model, folder), torch.no_grad():
                model(torch.randn(TOKENS, HIDDEN).chunk(world, 1)[rank])

        main(0) if world == 1 else on_ranks(main)
        Path(folder, "cublaslt-7.log").write_text(LOG_LINE.format(k=HIDDEN // world, id=world))
    result = report("check", "full", "sharded")
    assert result["step"]["algos_command"] == "shardiff algos full sharded"
    assert [(each["layer"], each["k"]) for each in result["gemms"]] == [("down", 64), ("down", 32)]
    assert ["id=1" in result["gemms"][0]["chosen"], "id=2" in result["gemms"][1]["chosen"]] == [
        True
    ] * 2


def test_mistakes_are_named():
    old = DATA / "capture-2" / "full"
    assert "lists no GEMM" in refusal("algos", old, old)
    assert "give two captures" in refusal("algos", old)
    assert "leave out --dtype" in refusal("algos", old, old, "--dtype", "fp32")
