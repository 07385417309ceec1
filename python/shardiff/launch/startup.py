"""Begins to record a process below `shardiff verify`, once it shows that it may train a model.

Launchers import torch too. They must not wait for the recorder, which takes seconds to import.
"""

from __future__ import annotations

import atexit
import multiprocessing.process
import sys
import threading
from contextlib import ExitStack
from functools import wraps
from types import FrameType
from typing import Any
from unittest.mock import patch

import torch

from shardiff.launch.seeds import seed_generators
from shardiff.launch.verify_job import VerifyJob

SIGNS = ExitStack()  # the patches that wait for a sign
OWNERS = (
    (torch.nn.Module, "__init__"),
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


def is_sign(subject: Any) -> bool:
    """Daemons are the workers of loaders and pools."""
    processes = (multiprocessing.current_process(), subject)
    has_daemon = any(
        isinstance(p, multiprocessing.process.BaseProcess) and p.daemon for p in processes
    )
    is_main = threading.current_thread() is threading.main_thread()
    return is_main and not has_daemon and not is_importing_torch()


def arm(environment: dict[str, str], folder: str, first_states: dict[str, Any]) -> None:
    """`environment` and `folder` are those that the process began with."""
    seed_generators(first_states)
    job = VerifyJob.of_this_process(environment, folder)

    def tell_of_error() -> None:
        if hasattr(sys, "last_value"):
            job.tell("raised")

    atexit.register(tell_of_error)

    def wait_in(owner: Any, name: str) -> None:
        original = getattr(owner, name)

        @wraps(original)
        def begin(subject: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not is_sign(subject):
                return original(subject, *args, **kwargs)
            SIGNS.close()
            from shardiff.launch.running import watch_this_process

            watch_this_process(job.request())
            return getattr(owner, name)(subject, *args, **kwargs)

        SIGNS.enter_context(patch.object(owner, name, begin))

    for owner, name in OWNERS:
        wait_in(owner, name)
