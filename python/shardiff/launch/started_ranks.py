"""The ranks that a script starts itself. When they are cut short, so is the script."""

from __future__ import annotations

import multiprocessing
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import wait
from typing import Any

from shardiff.launch.ending import WAIT_SECONDS, exit_now


class StartedRanks:
    """The script would take their exit for the end of training, and go on to its own ending."""

    def __init__(self, is_rank_itself: Callable[[], bool], before_exit: Callable[[], None]) -> None:
        self.is_rank_itself, self.before_exit = is_rank_itself, before_exit
        # A rank writes to this before it exits. Nothing reads it, so it then stays readable.
        self.reader, self.writer = multiprocessing.Pipe(duplex=False)
        self.polls: dict[int, Callable[..., int | None]] = {}  # by each process's sentinel
        self.exiting = threading.Lock()
        # The script may be waiting for a result in a queue, and not for the processes.
        threading.Thread(target=self.exit_if_cut_short, args=(None,), daemon=True).start()

    def add(self, process: Any) -> None:
        """join(), exitcode and is_alive() all learn of a process's end through its poll()."""
        popen, sentinel = process._popen, process.sentinel
        original = self.polls[sentinel] = popen.poll

        def poll(*args: Any) -> int | None:
            status: int | None = original(*args)
            if status is not None:
                self.exit_if_cut_short(0)
                # Nothing may keep it alive, or its pipes would stay open.
                self.polls.pop(sentinel, None)
                vars(popen).pop("poll", None)
            return status

        popen.poll = poll

    def exit_if_cut_short(self, seconds: float | None) -> None:
        if not self.reader.poll(seconds) or self.is_rank_itself():
            return
        with self.exiting:
            deadline, status = time.monotonic() + 2 * WAIT_SECONDS, 0
            for sentinel, poll in list(self.polls.items()):
                if poll() is None and wait([sentinel], max(deadline - time.monotonic(), 0)):
                    poll(0)  # which waits for the status
                status = max(status, poll() or 0)
            self.before_exit()
            exit_now(status)
