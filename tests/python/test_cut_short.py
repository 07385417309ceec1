"""How `record` ends a script, and what it makes of one that ended early."""

import os
import subprocess
import time
from pathlib import Path

import pytest
from support import call, missing_text, record, record_command, report

SCRIPT = Path(__file__).with_name("ending_script.py")


@pytest.mark.parametrize(
    ("words", "ranks"),
    [("loader pool", 0), ("spawn", 0), ("queue", 0), ("spawn pipeline", 0), ("pipeline", 2)],
)
def test_a_script_that_is_cut_short_runs_none_of_its_ending(words, ranks):
    done = record("run", SCRIPT, *words.split(), ranks=ranks)
    assert "1 optimizer step" in done.stderr
    assert "Traceback" not in done.stderr
    assert os.listdir() == ["run"]  # nor the store's file, which would break the next run
    assert all(name.endswith(".safetensors") for name in os.listdir("run"))


def test_a_script_that_ends_by_itself_runs_all_of_it():
    record("run", "--steps", 60, "--no-shadow", "--compact", SCRIPT)
    assert sorted(os.listdir("ended")) == ["atexit", "finally", "last line"]


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGALRM"])
def test_a_run_that_a_signal_ended_is_incomplete(name):
    assert f"cut short by {name}" in record("run", SCRIPT, name, status=2).stderr
    result = report("check", "run", "run")
    assert result["verdict"] == "inconclusive"
    assert f"rank 0 was cut short by {name}" in missing_text(result)


@pytest.mark.parametrize("words", ["no_room", "no_room spawn"])
def test_a_full_disk_is_one_message_that_the_script_cannot_catch(words):
    (said,) = record("run", SCRIPT, *words.split(), status=2).stderr.splitlines()
    assert "nothing was saved: cannot write" in said
    assert not Path("ended").exists()


def test_a_signal_from_before_the_capture_counts_if_the_script_then_stops_early():
    said = record("run", "--steps", 3, SCRIPT, "earlier_signal", status=2).stderr
    assert "cut short by SIGUSR1" in said


def test_a_rank_with_no_memory_ends_the_others_without_their_endings():
    (said,) = record("run", SCRIPT, "spawn", "no_memory", status=2).stderr.splitlines()
    assert "ran out of memory" in said
    assert not Path("ended").exists()


def test_saved_tensors_are_kept_and_the_script_is_not_started():
    call("run", "row-linear", "--tokens", 4, "--in", 32, "--out", 8, "--save", "run")
    before = {path: path.read_bytes() for path in Path("run").iterdir()}
    assert "is not a capture" in record("run", SCRIPT, status=2).stderr
    assert {path: path.read_bytes() for path in Path("run").iterdir()} == before
    assert not Path("ended").exists()


def test_a_job_does_not_replace_one_that_saved_after_it_started():
    with subprocess.Popen(record_command("run", SCRIPT, "late"), stderr=subprocess.PIPE) as late:
        try:
            while not Path("waiting").exists() and late.poll() is None:
                time.sleep(0.05)
            record("run", SCRIPT)
            saved = Path("run/rank0.safetensors").read_bytes()
        finally:
            Path("go").touch()
        assert b"Give each its own folder" in late.communicate(timeout=120)[1]
    assert late.returncode == 2
    assert Path("run/rank0.safetensors").read_bytes() == saved
    assert not Path("ended").exists()
