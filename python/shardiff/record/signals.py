"""Notices a signal that asks the program to stop, even if the program handles it."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

# Schedulers announce a job's end with SIGXCPU, SIGUSR1 or SIGUSR2.
STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGXCPU", "SIGUSR1", "SIGUSR2")


@dataclass
class WatchedHandler:
    handler: Any
    received: list[str]

    def __call__(self, number: int, frame: Any) -> Any:
        self.received.append(signal.Signals(number).name)
        return self.handler(number, frame)


@contextmanager
def watch_signals(names: Iterable[str] = STOP_SIGNALS) -> Iterator[list[str]]:
    """Gives a list, to which the name of each is added as it reaches a handler."""
    received: list[str] = []
    if threading.current_thread() is not threading.main_thread():  # handlers run only there
        yield received
        return
    numbers = {signal.Signals[name] for name in names}
    install, look_up = signal.signal, signal.getsignal

    def unwrapped(handler: Any) -> Any:
        is_ours = isinstance(handler, WatchedHandler) and handler.received is received
        return handler.handler if is_ours else handler

    def install_watched(signalnum: Any, handler: Any) -> Any:
        is_watched = signalnum in numbers and callable(handler)
        return unwrapped(
            install(signalnum, WatchedHandler(handler, received) if is_watched else handler)
        )

    for number in numbers:
        if callable(handler := look_up(number)):
            install_watched(number, handler)
    try:
        with (
            patch.object(signal, "signal", install_watched),
            patch.object(signal, "getsignal", lambda number: unwrapped(look_up(number))),
        ):
            yield received
    finally:
        # An engine's worker saves from another thread, and keeps handlers that only take notes.
        for number in numbers if threading.current_thread() is threading.main_thread() else ():
            if unwrapped(handler := look_up(number)) is not handler:
                install(number, unwrapped(handler))
