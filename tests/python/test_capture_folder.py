"""What a capture may do to its folder, and which files `check` takes for one run."""

import multiprocessing
import os
import resource
import shutil
import signal
import stat
from pathlib import Path

import pytest
import shardiff
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from support import (
    DATA,
    PASSES,
    call,
    capture_step,
    finish,
    missing_text,
    on_ranks,
    refusal,
    report,
    start,
)
from torch import nn


def model_and_batch():
    torch.manual_seed(0)
    return nn.Linear(6, 3), torch.randn(4, 6)


def capture_alone(folder):
    model, x = model_and_batch()
    capture_step(model, folder, x)


def capture_rank(folder, rank, **options):
    model, x = model_and_batch()
    with shardiff.capture(model, folder, **options):
        model(x.chunk(2)[rank]).square().mean().backward()
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad.div_(2))


def capture_on_ranks(*folders):
    on_ranks(lambda rank: [capture_rank(folder, rank) for folder in folders])


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.mark.parametrize("name", ["rank0.safetensors", "rank7.safetensors"])
@pytest.mark.parametrize("kind", ["weights", "empty", "damaged"])
def test_a_file_that_is_not_shown_to_be_a_capture_is_kept(name, kind):
    capture_alone("run")
    if kind == "weights":
        save_file({"weight": torch.ones(3)}, f"run/{name}")
    else:
        whole = Path("run/rank0.safetensors").read_bytes()
        Path("run", name).write_bytes(whole[:-9] if kind == "damaged" else b"")
    before = contents("run")
    with pytest.raises(shardiff.ShardiffError, match=f"{name} is not a capture"):
        capture_alone("run")
    assert contents("run") == before


def test_other_files_are_left_and_none_is_added():
    Path("run").mkdir()
    names = ["rank0.part", "rank0.safetensors.part", "rank00.safetensors", "ranking.safetensors"]
    for name in names:
        Path("run", name).write_text(name)
    capture_alone("run")
    after = contents("run")
    assert after.pop("rank0.safetensors")
    assert after == {name: name.encode() for name in names}


def test_what_the_program_saves_there_meanwhile_is_kept():
    model, x = model_and_batch()
    refused = pytest.raises(shardiff.ShardiffError, match="is not a capture")
    with refused, shardiff.capture(model, "run"):
        model(x)
        Path("run/rank0.safetensors").write_text("weights")
    assert contents("run") == {"rank0.safetensors": b"weights"}


def test_an_earlier_capture_of_more_ranks_is_replaced():
    capture_on_ranks("run")
    capture_alone("run")
    assert os.listdir("run") == ["rank0.safetensors"]


def test_run_does_not_save_over_a_capture():
    capture_alone("run")
    before = contents("run")
    assert "is a capture" in refusal("run", "row-linear", "--tokens", 4, "--save", "run")
    assert contents("run") == before


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o007, 0o660), (0o077, 0o600)])
def test_the_umask_decides_who_may_read_a_capture(umask, mode):
    earlier = os.umask(umask)
    try:
        capture_alone("run")
    finally:
        os.umask(earlier)
    assert stat.S_IMODE(os.stat("run/rank0.safetensors").st_mode) == mode


def test_a_file_that_does_not_fit_is_named_and_leaves_nothing():
    def capture_with_no_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
        with pytest.raises(shardiff.ShardiffError, match=r"cannot write .*rank0.*too large"):
            capture_alone("run")

    assert finish(start(capture_with_no_room)) == 0
    assert os.listdir("run") == []


def test_a_second_job_is_kept_out_until_the_first_is_killed():
    inside = multiprocessing.get_context("fork").Event()

    def first_job():
        with shardiff.capture(model_and_batch()[0], "run"):
            inside.set()
            signal.pause()

    def second_job(rank):
        with pytest.raises(shardiff.ShardiffError, match="Give each its own folder"):
            capture_rank("run", rank)

    process = start(first_job)
    try:
        assert inside.wait(60)
        on_ranks(second_job)
    finally:
        process.kill()
        process.join()
    capture_alone("run")
    assert os.listdir("run") == ["rank0.safetensors"]


def test_two_groups_of_one_job_cannot_share_a_folder():
    def capture_own_group(rank):
        group, (model, x) = [dist.new_group([each]) for each in range(2)][rank], model_and_batch()
        if rank == 0:
            with shardiff.capture(model, "run", group=group, shadow=False):
                model(x)
                dist.barrier()
                dist.barrier()
        else:
            dist.barrier()
            with pytest.raises(shardiff.ShardiffError, match="another group"):
                capture_step(model, "run", x, group=group)
            dist.barrier()

    on_ranks(capture_own_group)


@pytest.mark.parametrize("jobs", [[("a",), ("b",)], [("a", "b")]], ids=["two-jobs", "one-job"])
def test_ranks_of_two_runs_are_not_one(jobs):
    capture_alone("full")
    for folders in jobs:
        capture_on_ranks(*folders)
    assert report("check", "full", "b")["verdict"] in PASSES
    shutil.copy("a/rank1.safetensors", "b")
    assert "from different runs" in refusal("check", "full", "b")


def test_one_rank_twice_is_not_two():
    capture_on_ranks("run")
    shutil.copy("run/rank0.safetensors", "run/rank1.safetensors")
    assert "was written by rank 0" in refusal("check", "run")


def test_nodes_with_folders_of_their_own_make_one_run():
    capture_alone("full")
    on_ranks(lambda rank: capture_rank(f"node{rank}", rank))
    shutil.copy("node1/rank1.safetensors", "node0")
    assert report("check", "full", "node0")["verdict"] in PASSES


def test_a_rank_that_missed_one_capture_spoils_no_later_one():
    def capture_after_a_miss(rank):
        if rank == 0:
            capture_step(model_and_batch()[0], "missed", torch.ones(1, 6), shadow=False)
        capture_rank("run", rank)

    capture_alone("full")
    on_ranks(capture_after_a_miss)
    assert report("check", "full", "run")["verdict"] in PASSES


def test_a_copy_of_a_run_is_known_for_one():
    capture_alone("run")
    shutil.copytree("run", "copy")
    assert "the same capture" in report("check", "run", "copy")["notes"][0]


def test_released_ranks_open_but_not_twice_or_beside_a_new_one():
    released = DATA / "capture-2" / "ranks"
    assert report("check", released / "full", released / "sharded")["verdict"] in PASSES
    shutil.copytree(released / "sharded", "mixed")
    shutil.copy("mixed/rank0.safetensors", "mixed/rank1.safetensors")
    assert "written by the same rank" in refusal("check", released / "full", "mixed")
    capture_on_ranks("new")
    shutil.copy("new/rank1.safetensors", "mixed")
    assert "from different runs" in refusal("check", released / "full", "mixed")


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGUSR1"])
def test_a_signal_that_the_program_handles_leaves_the_capture_incomplete(name):
    model, x = model_and_batch()
    earlier = signal.getsignal(signal.Signals[name])
    try:
        with shardiff.capture(model, "run"):
            signal.signal(signal.Signals[name], lambda *_: None)
            model(x)
            signal.raise_signal(signal.Signals[name])
    finally:
        signal.signal(signal.Signals[name], earlier)
    result = report("check", "run", "run")
    assert result["verdict"] == "inconclusive"
    assert f"cut short by {name}" in missing_text(result)


def test_the_program_sees_its_own_handlers_and_keeps_them():
    model, x = model_and_batch()
    earlier = signal.signal(signal.SIGUSR2, repr)
    with shardiff.capture(model, "run"):
        model(x)
        assert signal.getsignal(signal.SIGUSR2) is repr
        assert signal.signal(signal.SIGUSR2, print) is repr
    assert signal.signal(signal.SIGUSR2, earlier) is print


def test_a_second_script_under_one_launcher_is_another_run():
    def capture_twice(rank):
        capture_rank("run", rank)
        dist.barrier()
        if rank == 0:
            shutil.copytree("run", "first")
        dist.barrier()
        # As in a new process, which finds the same store.
        shardiff.rendezvous.saved_files.CAPTURES_BEGUN.clear()
        capture_rank("run", rank)

    on_ranks(capture_twice)
    shutil.copy("first/rank1.safetensors", "run")
    assert "from different runs" in refusal("check", "run")


def test_a_signal_to_a_forked_worker_is_not_the_programs():
    def worker():
        signal.signal(signal.SIGTERM, lambda *_: None)
        signal.raise_signal(signal.SIGTERM)

    model, x = model_and_batch()
    with shardiff.capture(model, "run"):
        model(x).sum().backward()
        assert finish(start(worker)) == 0
    assert call("check", "run", "run").returncode == 0


@pytest.mark.parametrize("method", ["capture_begin", "replay"])
def test_a_cuda_graph_is_refused_even_if_the_program_catches_that(method):
    model, x = model_and_batch()
    with shardiff.capture(model, "run"):
        model(x).sum().backward()
        with pytest.raises(shardiff.ShardiffError, match="Switch CUDA graphs off"):
            getattr(torch.cuda.CUDAGraph, method)(None)
    assert "met a CUDA graph" in missing_text(report("check", "run", "run"))
