"""What `shardiff verify` asks of a run, and what the run tells it.

They talk through files in a work folder, which src/study/verify.cpp makes and removes.
"""

from __future__ import annotations

import json
import multiprocessing
import os
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from shardiff.launch.request import Request, request_from_flags

# verify ends every process as soon as it is told. Those on other nodes end themselves after this.
LAST_SECONDS = 10.0
RANK_COUNTS = [
    "WORLD_SIZE",
    "LOCAL_WORLD_SIZE",
    "GROUP_WORLD_SIZE",
    "ROLE_WORLD_SIZE",
    "LOCAL_SIZE",
    "CROSS_SIZE",
    "PMI_SIZE",
    "OMPI_COMM_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "SLURM_NTASKS",
    "SLURM_NNODES",
    "LT_DEVICES",
    "LT_NUM_NODES",
]
ONE_PROCESS = "SHARDIFF_ONE_PROCESS"  # set where verify has taken the launcher away
FIRST_RANKS = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")
LAUNCHERS_OWN = ("TORCHELASTIC_", "OMPI_", "PMIX_", "PMI_")  # that launcher is gone by then


def for_one_process(environment: dict[str, str]) -> dict[str, str]:
    """Rank 0's environment, as its launcher would have made it for one rank."""
    kept = {
        name: "1" if name in RANK_COUNTS else value
        for name, value in environment.items()
        if not name.startswith(LAUNCHERS_OWN) or name.startswith("OMPI_COMM_WORLD_")
    }
    # With several GPUs, transformers' Trainer would use them all.
    kept["CUDA_VISIBLE_DEVICES"] = kept.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    kept[ONE_PROCESS] = "1"
    return kept | ({"MASTER_ADDR": "127.0.0.1"} if "MASTER_ADDR" in kept else {})


@dataclass(frozen=True)
class VerifyJob:
    work: Path
    folder: str
    flags: list[str]  # of record
    leads: bool  # another run may follow it
    follows: int  # the number of ranks that it may follow, or 0
    in_turn: bool  # it takes their batches one after another, and not together
    follows_readers: bool  # batches are also taken where no DataLoader gives them
    splits_batch_norm: bool
    is_repeated: bool  # the command ran before, as it is
    command: list[str]
    environment: dict[str, str]
    first_folder: str

    @classmethod
    def of_this_process(cls, environment: dict[str, str], first_folder: str) -> VerifyJob:
        path = Path(os.environ["SHARDIFF_VERIFY"])
        asked = json.loads(path.read_bytes())
        command = [sys.executable, *sys.orig_argv[1:]]
        return cls(
            path.parent,
            **asked,
            command=command,
            environment=environment,
            first_folder=first_folder,
        )

    def request(self) -> Request:
        return replace(request_from_flags(self.folder, self.flags), job=self)

    def tell(self, name: str, text: str = "") -> None:
        draft = self.work / f"{name}.{os.getpid()}"
        with suppress(FileNotFoundError):  # verify has ended, and this process is on another node
            draft.write_text(text, encoding="utf-8")
            draft.replace(self.work / name)

    def begin_capture(self, rank: int) -> None:
        os.environ["SHARDIFF_VERIFY"] = ""  # a process that a rank starts from now on is no rank
        has_launcher = any(name in self.environment for name in FIRST_RANKS)
        if rank == 0 and has_launcher and multiprocessing.parent_process() is None:
            facts = {"words": self.command, "environment": for_one_process(self.environment)}
            self.tell("command", json.dumps(facts | {"folder": self.first_folder}))

    def end(self, failure: str) -> None:
        """If this process exited first, a shell script around it would go on to its next line."""
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        self.tell("ended", failure)
        time.sleep(LAST_SECONDS)
