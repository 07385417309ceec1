"""What the capture of a script and its plain run share: how a rank saves, and then ends."""

from __future__ import annotations

import os
import threading
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack

import torch.distributed as dist

from shardiff.binary import BAD_INPUT, PASSED
from shardiff.errors import ShardiffError, warn
from shardiff.launch.ending import Ending
from shardiff.launch.request import Request
from shardiff.launch.saved_ranks import SavedRanks
from shardiff.launch.summary import Saved
from shardiff.record.obstacles import is_out_of_memory


def own_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def own_world() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def lacks_process_group() -> bool:
    return os.environ.get("WORLD_SIZE", "1") != "1" and not dist.is_initialized()


class ScriptRun(ABC):
    def __init__(self, request: Request, before_exit: Callable[[], None]) -> None:
        self.request, self.before_exit = request, before_exit
        self.signals: list[str] = []  # that the script has handled, from its first line on
        self.passed_over: set[str] = set()  # classes of the modules that ran before any capture
        self.before_capture: Callable[[], None] = lambda: None
        self.has_workers = False  # processes of its own, which may run the model
        self.in_pass = threading.RLock()
        self.ending: Ending | None = None  # from when this rank has saved

    @abstractmethod
    def watch(self, cleanup: ExitStack) -> None: ...

    @property
    @abstractmethod
    def has_begun(self) -> bool: ...

    @abstractmethod
    def finish(self, error: BaseException | None = None) -> None:
        """Saves what there is. `error` is what has ended the script, if anything did."""

    def close(self, error: BaseException | None) -> None:  # noqa: B027
        """At the script's end, after finish()."""

    def save_if_serving(self) -> None:  # noqa: B027
        """Between two passes, and in any thread. A run that trains ends at its own steps."""

    def leave(self) -> None:  # noqa: B027
        """Likewise, for a helper of a script that has a model of its own."""

    @property
    def is_saved(self) -> bool:
        return self.ending is not None

    def tell_progress(self, text: str) -> None:
        if self.request.job is not None and own_rank() == 0:
            self.request.job.tell("progress", text)

    def end_with(self, saved: Saved, save: Callable[[], str]) -> None:
        """`save` writes this rank's file, and returns why that is incomplete, if it is."""
        saved_ranks = SavedRanks()
        try:
            saved["failure"] = save()
            file = self.request.folder / f"rank{saved_ranks.rank}.safetensors"
            saved["size"] = file.stat().st_size
        except Exception as failure:
            if not isinstance(failure, ShardiffError) and not is_out_of_memory(failure):
                traceback.print_exc()
            saved["failure"] = f"nothing was saved: {failure}"
        if saved["failure"]:
            warn(saved["failure"])
        saved_ranks.answer(saved)
        status = BAD_INPUT if saved["failure"] else PASSED
        self.ending = Ending(saved_ranks, self.request.shown_folder, status, self.before_exit)
