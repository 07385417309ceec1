"""Begins to record a process below `shardiff verify`, once it shows that it may train a model.

Launchers import torch too. They must not wait for the recorder, which takes seconds to import.
"""

from __future__ import annotations

import atexit
import inspect
import multiprocessing.process
import sys
import threading
from contextlib import ExitStack
from functools import wraps
from types import FrameType
from typing import Any, NoReturn
from unittest.mock import patch

import torch
import torch.distributed as dist

from shardiff.errors import ShardiffError
from shardiff.launch.seeds import seed_generators
from shardiff.launch.verify_job import ONE_PROCESS, VerifyJob
from shardiff.launch.workers import is_helper

SIGNS = ExitStack()  # the patches that wait for a sign
OWNERS = (
    (dist, "init_process_group"),
    (torch.nn.Module, "__init__"),
    (torch, "compile"),
    (torch.nn.Module, "__setstate__"),  # a whole model is unpickled
    (torch.utils.data.DataLoader, "__init__"),
    (multiprocessing.process.BaseProcess, "start"),
)


def is_importing_torch() -> bool:
    """The recorder could not import a part of it that is half imported."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if frame.f_code.co_name == "<module>" and package in ("torch", "shardiff"):
            return True
        frame = frame.f_back
    return False


def is_sign(arguments: tuple[Any, ...]) -> bool:
    processes = (multiprocessing.current_process(), *arguments[:1])
    has_helper = any(
        isinstance(p, multiprocessing.process.BaseProcess) and p.daemon and is_helper(p)
        for p in processes
    )
    is_main = threading.current_thread() is threading.main_thread()
    return is_main and not has_helper and not is_importing_torch()


def refuse_other_ranks() -> None:
    """A script that has their number from a flag would wait for them until it timed out."""
    original = dist.init_process_group

    @wraps(original)
    def init_process_group(*args: Any, **kwargs: Any) -> None:
        world = inspect.signature(original).bind(*args, **kwargs).arguments.get("world_size", 1)
        if world > 1:
            raise ShardiffError(f"the script asks for {world} ranks, and was started alone")
        original(*args, **kwargs)

    dist.init_process_group = init_process_group


def tell_of_error(job: VerifyJob) -> None:
    """At exit, so that verify can show the output up to there, and not the launcher's after it."""
    original, statuses = sys.exit, []

    @wraps(original)
    def exit_with(status: Any = None) -> NoReturn:
        statuses.append(status)
        original(status)

    def at_exit() -> None:
        if hasattr(sys, "last_value") or any(statuses[-1:]):
            job.tell("raised")

    sys.exit = exit_with
    atexit.register(at_exit)


def arm(environment: dict[str, str], folder: str, first_states: dict[str, Any]) -> None:
    """`environment` and `folder` are those that the process began with."""
    seed_generators(first_states)
    if ONE_PROCESS in environment:
        refuse_other_ranks()
    job = VerifyJob.of_this_process(environment, folder)
    tell_of_error(job)
    is_waiting = [True]
    SIGNS.callback(is_waiting.clear)

    def wait_in(owner: Any, name: str) -> None:
        original = getattr(owner, name)

        @wraps(original)
        def begin(*args: Any, **kwargs: Any) -> Any:
            # The script may have imported this function by its name.
            if not is_waiting or not is_sign(args):
                return original(*args, **kwargs)
            SIGNS.close()
            from shardiff.launch.running import watch_this_process

            watch_this_process(job.request())
            return getattr(owner, name)(*args, **kwargs)

        SIGNS.enter_context(patch.object(owner, name, begin))

    for owner, name in OWNERS:
        wait_in(owner, name)
