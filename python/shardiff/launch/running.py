"""Runs a script as `python` would, in this process and in the ranks that it starts."""

from __future__ import annotations

import atexit
import multiprocessing.process
import os
import runpy
import sys
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from shardiff.errors import ShardiffError, warn
from shardiff.format.folder import rank_files
from shardiff.format.folder_claim import clear_before_script
from shardiff.launch.ending import WAIT_SECONDS
from shardiff.launch.fewer_layers import FewerLayers
from shardiff.launch.recording import Recording
from shardiff.launch.request import Request
from shardiff.launch.script_run import ScriptRun, lacks_process_group
from shardiff.launch.seeds import seed_generators
from shardiff.launch.started_ranks import StartedRanks
from shardiff.launch.startup import SIGNS
from shardiff.launch.workers import LEAVE, SAVE, Workers, answer_parent, is_helper
from shardiff.plain.plain_run import PlainRun, has_probes
from shardiff.record.signals import STOP_SIGNALS, watch_signals
from shardiff.shadow.escapes import wrap_attribute

# How long rank 0 waits, at the script's end, to add up the other ranks' files.
LAST_WAIT_SECONDS = 60.0
SEED_AT_IMPORT = torch.initial_seed()
PATCHES = ExitStack()  # a forked rank undoes its parent's


class Watch:
    """Hears of the ranks that a script starts, and of its end."""

    def __init__(self, request: Request, parent: Connection | None) -> None:
        """`parent` is the process that started this rank, if it runs the script too."""
        kind = PlainRun if request.is_plain else Recording
        self.recording: ScriptRun = kind(request, self.before_exit)
        self.parent = parent
        self.started_ranks: StartedRanks | None = None
        self.workers = Workers()
        self.recording.before_capture = lambda: self.workers.ask(LEAVE)

    def obey(self, word: bytes) -> None:
        self.workers.ask(word)
        recording = self.recording
        # A rank may be stuck in its pass, because another has failed.
        if not recording.in_pass.acquire(timeout=WAIT_SECONDS):
            return
        try:
            (recording.leave if word == LEAVE else recording.save_if_serving)()
            if word == SAVE and recording.ending is not None:
                recording.ending.announce(WAIT_SECONDS)
        finally:
            recording.in_pass.release()

    def tell_parent(self) -> None:
        if self.parent is not None:
            with suppress(OSError):  # it has ended
                self.parent.send_bytes(b"cut short")

    def before_exit(self) -> None:
        job, ending = self.recording.request.job, self.recording.ending
        if job is not None:
            job.end("" if ending and not ending.status else "could not be captured")
        self.tell_parent()

    def install(self) -> None:
        SIGNS.close()
        PATCHES.close()
        atexit.unregister(end_at_exit)
        # An alarm may be only a timer, so it counts only for a script that ends early.
        self.recording.signals = PATCHES.enter_context(watch_signals([*STOP_SIGNALS, "SIGALRM"]))
        wrap_attribute(PATCHES, dist, "destroy_process_group", self.destroy_group)
        wrap_attribute(PATCHES, multiprocessing.process.BaseProcess, "start", self.start_process)
        wrap_attribute(PATCHES, os, "kill", self.workers.kill)
        self.recording.watch(PATCHES)
        if (layers := self.recording.request.layers) is not None:
            FewerLayers(layers).install()

    def destroy_group(self, original: Any, group: Any = None) -> None:
        """Saving asks the process group for this rank's place."""
        if group is None or group is dist.group.WORLD:
            self.end(sys.exc_info()[1])  # this may be a `finally`
        original(group)

    def start_process(self, original: Any, process: Any) -> None:
        """A script may start its own ranks, or an engine its workers."""
        if is_helper(process) or dist.is_initialized() or self.recording.has_begun:
            return original(process)  # type: ignore[no-any-return]
        recording = self.recording
        if self.started_ranks is None:
            self.started_ranks = StartedRanks(lambda: recording.is_saved, self.tell_parent)
        ranks = self.started_ranks

        def start(line: Connection) -> None:
            run = partial(type(process).run, process)
            process.run = partial(record_rank, recording.request, ranks.writer, line, run)
            try:
                original(process)
            finally:
                del process.run

        self.workers.start(process, start)
        recording.has_workers = True
        ranks.add(process)

    def end(self, error: BaseException | None) -> None:
        """`error` is what ends the script, if it did not run to its end."""
        recording = self.recording
        failure = error if error is not None and is_failure(error) else None
        if failure is None:
            self.workers.ask(SAVE)
        try:
            with recording.in_pass:
                recording.finish(failure)
            if recording.ending is not None:
                recording.ending.announce(LAST_WAIT_SECONDS if failure is None else 0)
        finally:
            recording.close(error)


def is_failure(error: BaseException) -> bool:
    return not isinstance(error, SystemExit) or error.code not in (0, None)


def destroy_any_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def run_watched(
    request: Request,
    program: Callable[[], object],
    parent: Connection | None = None,
    line: Connection | None = None,
) -> Watch:
    watch = Watch(request, parent)
    watch.install()
    if line is not None:
        answer_parent(line, watch.obey)
    else:
        atexit.register(destroy_any_group)  # after an engine's own handlers, which still need it
    try:
        program()
    except BaseException as error:
        watch.end(error)
        if is_failure(error):
            raise
    else:
        watch.end(None)
    if line is not None:
        destroy_any_group()
    if watch.recording.ending is not None and watch.recording.ending.status:
        sys.exit(watch.recording.ending.status)
    return watch


def end_at_exit(watch: Watch) -> None:
    watch.end(getattr(sys, "last_value", None))


def watch_this_process(request: Request) -> None:
    """From inside a script that Python itself runs."""
    watch = Watch(request, None)
    watch.install()
    atexit.register(end_at_exit, watch)


def record_rank(
    request: Request, parent: Connection, line: Connection, run: Callable[[], object]
) -> None:
    # Under verify it was seeded as it began. A forked rank has its parent's state, as it would.
    if request.job is None and torch.initial_seed() == SEED_AT_IMPORT:
        seed_generators({})
    run_watched(request, run, parent, line)


def run_as_main(request: Request) -> None:
    sys.argv = [request.script, *request.arguments]
    if request.is_module:
        runpy.run_module(request.script, run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = str(Path(request.script).resolve().parent)
        runpy.run_path(os.path.abspath(request.script), run_name="__main__")


def why_nothing_was_captured(recording: ScriptRun) -> str:
    request, ran = recording.request, ", ".join(sorted(recording.passed_over))
    if request.is_plain:
        return f"{request.script} did not run on as many ranks as its capture has"
    if ran and lacks_process_group():
        return (
            f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, but {request.script} ran its model with "
            "no process group. Start it with python, or have it call init_process_group"
        )
    if ran and request.model is not None:
        return f"no module of the class {request.model} ran. The script called {ran}"
    return f"{request.script} ended without calling an nn.Module that has parameters"


def show_script_error(error: Exception) -> None:
    """Its traceback, from the script's first frame on."""
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_globals.get("__name__", "").startswith(
        ("shardiff.", "runpy", "pkgutil")
    ):
        frames = frames.tb_next
    traceback.print_exception(type(error), error, frames)


def record_script(request: Request) -> None:
    if request.is_module and find_spec(request.script.partition(".")[0]) is None:
        raise ShardiffError(f"there is no module '{request.script}'")
    if request.is_plain and not has_probes(request.folder.parent):
        return warn("capturing changed nothing in this script, so it needs no plain run")
    request = replace(request, earlier_jobs=clear_before_script(request.folder))
    seed_generators({})
    try:
        watch = run_watched(request, partial(run_as_main, request))
    except ShardiffError:
        raise
    except Exception as error:
        show_script_error(error)
        sys.exit(1)
    is_empty = not watch.recording.is_saved and not (
        watch.started_ranks and rank_files(request.folder)
    )
    if is_empty:
        raise ShardiffError(f"nothing was captured: {why_nothing_was_captured(watch.recording)}")
