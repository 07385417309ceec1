"""Running the binary, `record` and ranks, in the test's own folder."""

import ctypes
import datetime
import json
import multiprocessing
import os
import subprocess
import sys
import traceback
import uuid
from pathlib import Path

import jsonschema
import shardiff
import torch.distributed as dist
from shardiff.binary import find_binary

ROOT = Path(__file__).resolve().parents[2]
DATA = ROOT / "tests" / "data"
SCHEMA = json.loads((ROOT / "docs" / "report.schema.json").read_text())
VALIDATOR = jsonschema.Draft202012Validator(SCHEMA | {"additionalProperties": False})
PASSES = ("identical", "rounding")


def call(*words):
    return subprocess.run([find_binary(), *map(str, words)], capture_output=True, text=True)


def report(*words):
    done = call(*words, "--json", "-")
    assert done.returncode in (0, 1, 4), (done.returncode, done.stderr)
    result = json.loads(done.stdout)
    VALIDATOR.validate(result)
    return result


def refusal(*words):
    done = call(*words)
    assert done.returncode == 2, done.stdout + done.stderr
    return done.stderr


def missing_text(result):
    return " ".join(f"{each['what']} {each['remedy']}" for each in result["missing"])


def record_command(*words, ranks=0):
    torchrun = (
        f"-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node {ranks}"
    )
    launcher = torchrun.split() if ranks else []
    return [sys.executable, *launcher, "-m", "shardiff", "record", *map(str, words)]


def record(*words, ranks=0, status=0):
    command = record_command(*words, ranks=ranks)
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def capture_step(model, folder, x, **options):
    with shardiff.capture(model, folder, **options):
        model(x).float().square().mean().backward()


def write_raw(target, values):
    """As a compiled kernel does, with no operator."""
    values = values.to(target.dtype).contiguous()
    ctypes.memmove(target.data_ptr(), values.data_ptr(), target.nbytes)


def start(function, *arguments):
    def main():
        try:
            function(*arguments)
        except BaseException:
            traceback.print_exc()
            sys.stderr.flush()
            os._exit(1)
        os._exit(0)

    process = multiprocessing.get_context("fork").Process(target=main)
    process.start()
    return process


def finish(process):
    process.join(120)
    process.kill()
    return process.exitcode


def on_ranks(function, world=2):
    """Calls it with each rank, in forked processes that form one job."""
    meeting_place = f"file://{Path.cwd()}/store-{uuid.uuid4()}"

    def main(rank):
        dist.init_process_group("gloo", meeting_place, datetime.timedelta(seconds=60), world, rank)
        function(rank)
        dist.barrier()

    processes = [start(main, rank) for rank in range(world)]
    assert list(map(finish, processes)) == [0] * world
