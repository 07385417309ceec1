"""The README's first example, recorded by `python -m shardiff record`."""

import os
import runpy
import subprocess
import sys
from functools import partial
from pathlib import Path

from comparing import REFERENCE, TESTED, assert_correct, checked
from forks import RANKS, run_forked

ON_CPU = Path(__file__).parents[2] / "examples/train.py"
ON_DEVICE = Path(__file__).with_name("train_on_device.py")


def record(folder, script, *words, rank=None):
    """What `python -m` does, without the seconds that a new Python takes."""
    if rank is not None:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS))
    sys.argv = ["shardiff", "record", folder, str(script), *words]
    runpy.run_module("shardiff", run_name="__main__")


def record_unsharded(script):
    run_forked(partial(record, REFERENCE, script), may_exit=True)


def record_on_ranks(*words):
    ranks = [partial(record, TESTED, ON_DEVICE, *words, rank=rank) for rank in range(RANKS)]
    run_forked(*ranks, may_exit=True)


def test_the_device_agrees_with_the_cpu():
    record_unsharded(ON_CPU)
    command = [sys.executable, "-m", "shardiff", "record", TESTED, ON_DEVICE]
    subprocess.run(command, check=True)
    assert_correct()


def test_the_missing_reduction_is_found():
    record_unsharded(ON_DEVICE)
    record_on_ranks()
    report = checked("defect")
    cause = report["causes"][0]
    assert cause["name"] == "missing-reduction"
    assert report["first_faulty"].startswith("layers.1.attention.q_norm")
    assert "the mesh axis tp" in cause["evidence"]


def test_the_mended_script_passes():
    record_unsharded(ON_CPU)
    record_on_ranks("--fixed")
    assert_correct()
