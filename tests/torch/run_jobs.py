"""Captures each case of each job in jobs/, in one process and on its ranks.

run_jobs.py FOLDER [PATTERN...]

A case's folder gets `full`, `sharded` and `case.json`, with the answer that it should get.
"""

import fnmatch
import importlib
import json
import sys
from pathlib import Path

import torch
import torch._dynamo  # once here, and not in every forked rank
from ranks import JOBS, Run, finish, start_ranks


def main():
    root, patterns = Path(sys.argv[1]).resolve(), sys.argv[2:] or ["*"]
    for path in sorted((Path(__file__).parent / "jobs").glob("*.py")):
        importlib.import_module(f"jobs.{path.stem}")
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
