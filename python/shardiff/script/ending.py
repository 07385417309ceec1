"""How a rank ends its script, once it has saved its capture."""

from __future__ import annotations

import os
import sys
import threading
from contextlib import suppress
from typing import NoReturn

from shardiff.script.roll_call import RollCall
from shardiff.script.summary import summary_of
from shardiff.shadow.presence import warn

# How long a rank that has saved waits for the rest, before it runs on in case they need it.
WAIT_SECONDS = 5.0


class StepsRecorded(SystemExit):
    """Ends the script as sys.exit(0) would: `finally` runs, and `except Exception` does not."""


def exit_now() -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(0)


class Ending:
    def __init__(self, roll_call: RollCall, shown_folder: str) -> None:
        self.roll_call, self.shown_folder = roll_call, shown_folder
        self.runs_on = False
        self.has_announced = False
        self.announcing = threading.Lock()

    def stop(self) -> None:
        """A later stage of a pipeline reaches its next pass only when this rank has sent to it.

        This rank then runs on, and may be stuck in a receive when the last one saves. So all ranks
        exit at once: one that cleaned up could wait for this one for ever.
        """
        have_all_saved = self.roll_call.wait(WAIT_SECONDS)
        if self.roll_call.agree_to_clean_up(have_all_saved):
            raise StepsRecorded(0)
        if have_all_saved:
            self.exit_with_the_last_rank()
        self.runs_on = True
        threading.Thread(target=self.exit_with_the_last_rank, daemon=True).start()

    def exit_with_the_last_rank(self) -> NoReturn:
        self.roll_call.wait()
        self.announce(0)
        self.roll_call.leave(WAIT_SECONDS)
        exit_now()

    def is_left_behind(self) -> bool:
        """Whether the other ranks are exiting, which makes this one's communication fail."""
        return self.runs_on and self.roll_call.wait(0)

    def announce(self, wait_seconds: float) -> None:
        """No caller returns before the summary is out, so each may then end the process."""
        roll_call = self.roll_call
        if roll_call.rank != 0 or self.has_announced:
            return
        roll_call.wait(wait_seconds)
        with self.announcing:
            if not self.has_announced:
                for line in summary_of(roll_call.answers, roll_call.world, self.shown_folder):
                    warn(line)
            self.has_announced = True
