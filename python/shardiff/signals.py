"""Notices a signal that asks the program to stop, even if the program handles it."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

# Schedulers announce a job's end with the last three.
STOP_SIGNALS = {"SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGXCPU", "SIGUSR1", "SIGUSR2"}
ALARM = "SIGALRM"  # which may be a time limit, or only a timer
SIGNAL_PIPES: list[int] = []


def forget_signal_pipes() -> None:
    """A forked worker's signals are its own."""
    if SIGNAL_PIPES:
        signal.set_wakeup_fd(-1)
    SIGNAL_PIPES.clear()


os.register_at_fork(after_in_child=forget_signal_pipes)


@contextmanager
def watch_signals() -> Iterator[list[str]]:
    """Gives a list, which has the names of those that came once the `with` has ended.

    Python writes the number of each signal to its wakeup file, whichever handler is installed.
    """
    received: list[str] = []
    if threading.current_thread() is not threading.main_thread():  # handlers run only there
        yield received
        return
    with ExitStack() as cleanup:
        reader, writer = os.pipe()
        for end in (reader, writer):
            os.set_blocking(end, False)
            cleanup.callback(os.close, end)
        earlier = signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        SIGNAL_PIPES.append(writer)
        try:
            yield received
        finally:
            SIGNAL_PIPES[:] = [each for each in SIGNAL_PIPES if each != writer]
            with suppress(OSError, ValueError):  # the earlier file may have been closed
                if (latest := signal.set_wakeup_fd(-1)) != writer:
                    earlier = latest
                signal.set_wakeup_fd(earlier)
            with suppress(OSError):
                numbers = os.read(reader, 1 << 16)
                received += sorted(
                    n for n in (*STOP_SIGNALS, ALARM) if signal.Signals[n] in numbers
                )
                os.write(earlier, numbers)  # asyncio learns of its signals so
