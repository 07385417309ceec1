"""The processes in which a serving engine runs its model.

They take no optimizer step and never end by themselves, so they save when their parent asks: at
its own end, or before it kills one of them.
"""

from __future__ import annotations

import multiprocessing
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any
from weakref import WeakKeyDictionary

SAVE, LEAVE = b"save", b"leave"
ENDING_SIGNALS = (signal.SIGTERM, signal.SIGKILL, signal.SIGINT)
LONGEST_SAVE_SECONDS = 600.0
# Their workers are daemons too, and run no model of the script's.
HELPERS = ("torch.utils.data.", "multiprocessing.")


def is_helper(process: Any) -> bool:
    code = type(process) if process._target is None else process._target
    return str(getattr(code, "__module__", "")).startswith(HELPERS)


class Workers:
    """The processes that this one has started, and that may have a capture."""

    def __init__(self) -> None:
        self.lines: WeakKeyDictionary[Any, Connection] = WeakKeyDictionary()
        self.pids: set[int] = set()
        self.asking = threading.RLock()

    def start(self, process: Any, start: Callable[[Connection], None]) -> None:
        own, theirs = multiprocessing.Pipe()
        with theirs:
            start(theirs)
        self.lines[process] = own
        self.pids.add(process.pid)

    def ask(self, word: bytes) -> None:
        """All at once, since ranks wait for each other as they save. LEAVE is only for daemons."""
        with self.asking:
            asked = [each for each in self.lines.items() if word == SAVE or each[0].daemon]
            for _, line in asked:
                with suppress(OSError):  # it has ended
                    line.send_bytes(word)
            deadline = time.monotonic() + LONGEST_SAVE_SECONDS
            for process, line in asked:
                with suppress(OSError, EOFError, ValueError):
                    while not line.poll(0.1) and process.is_alive() and time.monotonic() < deadline:
                        pass
                    if line.poll():
                        line.recv_bytes()

    def kill(self, original: Callable[[int, int], None], pid: int, number: int) -> None:
        """In place of os.kill, which Process.terminate() and psutil call too."""
        if number in ENDING_SIGNALS and pid in self.pids:
            self.ask(SAVE)
        original(pid, number)


def answer_parent(line: Connection, act: Callable[[bytes], None]) -> None:
    """In a thread, since the engine's own waits for its next request."""

    def answer() -> None:
        with suppress(OSError, EOFError), line:
            while True:
                act(line.recv_bytes())
                line.send_bytes(b"done")

    threading.Thread(target=answer, daemon=True).start()
