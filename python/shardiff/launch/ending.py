"""How a rank ends its script, once it has saved its capture.

The script is in the middle of its work. Its `finally` blocks, exit handlers and whatever follows
its loop would take that for the end, and might save a model of one step over a finished one. So
the process exits from where it is, and none of them runs.
"""

from __future__ import annotations

import ctypes
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any, NoReturn

from shardiff.errors import warn
from shardiff.format.folder_claim import LOCKS_HELD
from shardiff.launch.saved_ranks import SavedRanks
from shardiff.launch.summary import summary_of

# How long a rank that has saved waits for the rest, before it runs on in case they need it.
WAIT_SECONDS = 5.0


def drop_signal_handlers() -> None:
    """A launcher ends the other ranks when one fails, and the script's handler might then save."""
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGCHLD):
            signal.signal(number, signal.SIG_DFL)


def exit_now(status: int, pause_seconds: float = 0) -> NoReturn:
    """During the pause this thread keeps the GIL, so that the script runs no further."""
    try:
        drop_signal_handlers()
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError):
                stream.flush()
        for lock in LOCKS_HELD:
            lock.unlink(missing_ok=True)
        if pause_seconds:
            sys.setswitchinterval(1000)
            time.sleep(0.01)  # so that a thread that waits for the GIL takes the new interval
            ctypes.PyDLL(None).usleep(int(pause_seconds * 1e6))
        # Workers that were forked have the script's SIGTERM handler.
        for child in list(multiprocessing.process._children):  # type: ignore[attr-defined]
            child.kill()
    finally:
        os._exit(status)


def call_on_exception(see: Callable[[], None]) -> None:
    """From now on in this thread, before any `except` or `finally` gets the exception."""

    def trace(frame: FrameType, event: str, _argument: Any) -> Any:
        frame.f_trace_lines = False
        if event == "exception":
            see()
        return trace

    frame: FrameType | None = sys._getframe()
    while frame is not None:
        frame.f_trace, frame = trace, frame.f_back
    sys.settrace(trace)


class Ending:
    def __init__(
        self,
        saved_ranks: SavedRanks,
        shown_folder: str,
        status: int,
        before_exit: Callable[[], None],
    ) -> None:
        self.saved_ranks, self.shown_folder = saved_ranks, shown_folder
        self.status, self.before_exit = status, before_exit
        self.has_announced = False
        self.announcing, self.exiting = threading.Lock(), threading.Lock()

    def stop(self) -> None:
        """A later stage of a pipeline reaches its next pass only when this rank has sent to it.

        This rank then runs on, and may be stuck in a receive when the last one saves. That receive
        fails as the others exit, and the script must not get the error.
        """
        if self.saved_ranks.wait(WAIT_SECONDS):
            self.exit_with_the_last_rank()
        threading.Thread(target=self.exit_with_the_last_rank, daemon=True).start()
        call_on_exception(self.exit_if_all_have_saved)

    def exit_if_all_have_saved(self) -> None:
        if self.saved_ranks.wait(0):
            self.exit_with_the_last_rank()

    def exit_with_the_last_rank(self) -> NoReturn:
        self.saved_ranks.wait()
        drop_signal_handlers()
        with self.exiting:  # the second thread to get here waits for the end
            try:
                self.announce(0)
                self.before_exit()
                self.saved_ranks.leave(WAIT_SECONDS)
            finally:
                exit_now(self.status)

    def announce(self, wait_seconds: float) -> None:
        """No caller returns before the summary is out, so each may then end the process."""
        saved_ranks = self.saved_ranks
        if saved_ranks.rank != 0 or self.has_announced:
            return
        saved_ranks.wait(wait_seconds)
        with self.announcing:
            if not self.has_announced:
                for line in summary_of(saved_ranks.answers, saved_ranks.world, self.shown_folder):
                    warn(line)
            self.has_announced = True
