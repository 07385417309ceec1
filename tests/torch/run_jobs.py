"""Captures each case of each job, in one process and on its ranks.

run_jobs.py FOLDER [PATTERN...] [--jobs frameworks] [--no-shadow]

A case's folder gets `full`, `sharded` and `case.json`, with the answer that it should get.
"""

import argparse
import fnmatch
import gc
import importlib
import json
from pathlib import Path

import torch
import torch._dynamo  # once here, and not in every forked rank
from ranks import JOBS, Run, finish, start_ranks


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("root", type=Path)
    parser.add_argument("patterns", nargs="*", default=["*"])
    parser.add_argument("--jobs", default="jobs")
    parser.add_argument("--no-shadow", action="store_true")
    options = parser.parse_args()
    root, patterns, Run.shadow = options.root.resolve(), options.patterns, not options.no_shadow
    for path in sorted((Path(__file__).parent / options.jobs).glob("*.py")):
        importlib.import_module(f"{options.jobs}.{path.stem}")
    gc.freeze()  # or each rank copies every page, as it looks through the objects for tensors
    for name, job in JOBS.items():
        for number, (case, want) in enumerate(job.cases.items()):
            # A correct case runs in both dtypes, and the others take turns.
            dtypes = ["float32", "bfloat16"]
            dtypes = (
                [want["dtype"]]
                if "dtype" in want
                else dtypes
                if case == "ok"
                else [dtypes[number % 2]]
            )
            for dtype in (
                dtypes if any(fnmatch.fnmatch(f"{name}/{case}", p) for p in patterns) else ()
            ):
                folder = root / f"{name}-{case}-{dtype}"
                folder.mkdir(parents=True)
                sides = [
                    start_ranks(
                        job.function,
                        [
                            Run(case, getattr(torch, dtype), side, rank, world, folder)
                            for rank in range(world)
                        ],
                    )
                    for side, world in (("full", 1), ("sharded", job.world))
                ]
                crashed = not all([finish(processes) for processes in sides])
                (folder / "case.json").write_text(json.dumps(want | {"crashed": crashed}))


if __name__ == "__main__":
    main()
