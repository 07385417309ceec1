"""Ends every rank when one of them cannot go on with its capture.

If that one just exited, the others' collectives would fail, and their scripts would get an error
that shardiff caused, and run their `finally` blocks.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

import torch.distributed as dist

from shardiff.binary import BAD_INPUT
from shardiff.compat import Store
from shardiff.errors import warn
from shardiff.launch.ending import exit_now
from shardiff.rendezvous.store import shared_store

KEY = "gave up"
POLL_SECONDS = 0.1
# For this long no rank exits, so that all have stopped their scripts before the first does.
NOTICE_SECONDS = 2.0


class GivingUp:
    def __init__(self, before_exit: Callable[[], None]) -> None:
        self.before_exit = before_exit
        self.store: Store | None = None
        self.thread: threading.Thread | None = None
        self.is_over = threading.Event()

    def listen(self) -> None:
        if self.store is None and dist.is_initialized() and dist.get_world_size() > 1:
            self.store = shared_store("record")
            self.thread = threading.Thread(target=self.follow, args=(self.store,), daemon=True)
            self.thread.start()

    def stop_listening(self) -> None:
        self.is_over.set()
        if self.thread is not None:
            self.thread.join()

    def follow(self, store: Store) -> None:
        with suppress(RuntimeError):  # the rank that hosts the store has ended
            earlier = store.add(KEY, 0)
            while not self.is_over.wait(POLL_SECONDS):
                if store.add(KEY, 0) > earlier:
                    self.before_exit()
                    exit_now(BAD_INPUT, NOTICE_SECONDS)

    def give_up(self, reason: str) -> NoReturn:
        self.is_over.set()
        warn(reason)
        if self.store is not None:
            with suppress(RuntimeError):
                self.store.add(KEY, 1)
        self.before_exit()
        exit_now(BAD_INPUT, 0 if self.store is None else NOTICE_SECONDS)
