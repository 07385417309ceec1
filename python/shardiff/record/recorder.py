"""One rank's capture, from entering the `with` to its file."""

from __future__ import annotations

import math
import os
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from shardiff.compat import is_compiled, on_eager_call, unobserved
from shardiff.errors import ShardiffError
from shardiff.format.folder import write_rank, writing_to
from shardiff.format.folder_claim import claim_folder
from shardiff.format.schema import FORMAT
from shardiff.record.attention import AttentionRecorder
from shardiff.record.layers import LayerRecorder
from shardiff.record.logits import LogitsRecorder
from shardiff.record.losses import LossRecorder
from shardiff.record.mesh_axes import named_axes
from shardiff.record.module_calls import CallRecorder
from shardiff.record.names import Names
from shardiff.record.observer import Observer
from shardiff.record.obstacles import (
    DATA_PARALLEL,
    Obstacle,
    is_out_of_memory,
    out_of_memory,
    stopped_by,
    uses_several_devices,
    watch_for_obstacles,
)
from shardiff.record.parameter_states import ParameterRecorder
from shardiff.record.settings import torch_settings
from shardiff.record.signals import watch_signals
from shardiff.rendezvous.identity import Identity, new_identity
from shardiff.rendezvous.saved_files import WRITERS
from shardiff.rendezvous.store import has_process_group

NO_MEMBER = -1


def raised_in_backward(error: BaseException) -> bool:
    frames = traceback.walk_tb(error.__traceback__)
    return any(
        frame.f_globals.get("__name__", "").startswith("torch.autograd") for frame, _ in frames
    )


class Capture:
    """What `with capture(...) as c` gives."""

    def __init__(self, names: Names, observer: Observer, compact: bool) -> None:
        self.names, self.observer, self.compact = names, observer, compact
        self.cleanup = ExitStack()
        self.outside: set[str] = set()  # classes of modules that belong in it, and were not found
        self.is_discarded = False
        self.is_open_ended = False  # it goes on until its evidence is complete
        self.launch: dict[str, Any] = {}  # what record or verify has to tell the judge
        self.more_recorders: list[Any] = []  # theirs, each with a contents() like those below
        self.seed = torch.initial_seed()
        self.signals: list[str] = []
        self.calls = CallRecorder(names, observer, self.cleanup)
        self.ends = ParameterRecorder(names, observer, self.cleanup)
        self.layers = LayerRecorder(names, observer, self.cleanup)
        self.attentions = AttentionRecorder(self.calls)
        self.losses = LossRecorder(observer, self.cleanup)
        self.logits = LogitsRecorder(observer)
        observer.note_attention = self.attentions.note
        observer.note_softmax = self.logits.note_softmax
        self.calls.note_logits = self.logits.note_logits
        self.calls.before_pass = self.ends.before_pass
        self.layers.note_in_use = self.ends.starts.note_in_use
        self.ends.before_update = self.layers.settle_gradients

    def watch(self) -> None:
        self.signals = self.cleanup.enter_context(watch_signals())
        if any(uses_several_devices(module) for _, module in self.names.wrappers):
            self.observer.refuse(DATA_PARALLEL)
        watch_for_obstacles(self.observer.refuse, self.cleanup)
        # Dynamo cannot trace the hooks. Under a mode it skips frames, or raises for a full graph.
        if self.observer.has_twins or self.is_compiled():
            self.cleanup.enter_context(torch.compiler.set_stance("force_eager"))
        note_eager_call = partial(self.observer.event, "compiled", "torch.compile")
        self.cleanup.enter_context(on_eager_call(note_eager_call))
        # set_stance imports Dynamo, which lists PyTorch's functions. It must not see our patches.
        self.cleanup.enter_context(self.observer.active())
        self.ends.watch()
        if self.observer.has_twins:
            self.losses.watch()
        if not self.compact:
            self.layers.watch()
        # Last, so that its hook runs first and a new step has begun before the others ask.
        self.calls.watch()

    def clip(
        self, clip_gradients: Callable[[], Any], max_norm: float, norm_type: float = 2.0
    ) -> Any:
        """Calls your clipping code, which returns the total norm, and has it judged in sigmas."""
        if norm_type not in (1, 2, math.inf):
            raise ValueError(f"shardiff judges the 1, 2 and infinity norms, not {norm_type}")
        if self.compact:
            return clip_gradients()
        return self.layers.clip(clip_gradients, max_norm, norm_type)

    def updated_steps(self) -> int:
        return self.observer.step + self.ends.has_updated

    def is_compiled(self) -> bool:
        return any(is_compiled(module) for _, module in self.names.wrappers + self.names.modules)

    def why_incomplete(self) -> Obstacle | None:
        return self.observer.obstacle or next(map(stopped_by, self.signals), None)

    @unobserved()  # the shadow run of a recorded script outlives its capture
    def save(self, folder: Path, facts: dict[str, Any]) -> None:
        manifest, tensors = self.layers.contents()
        step = {
            "twins": self.observer.has_twins,
            "compact": self.compact,
            "open_ended": self.is_open_ended,
            "events": [vars(event) for event in self.observer.events],
            "dropouts": self.observer.dropouts,
            "gemms": self.observer.gemms,
            "form_checks": self.observer.form_checks,
            "flips": self.observer.flips,
            "axes": named_axes(self.names),
            "seed": str(self.seed),
        }
        recorders = self.calls, self.ends, self.attentions, self.losses, self.observer.graph
        for recorder in (*recorders, self.logits, *self.more_recorders):
            entries, summaries = recorder.contents()
            step, tensors = step | entries, tensors | summaries
        manifest |= {"format": FORMAT, "settings": torch_settings(), "only": self.names.only}
        manifest |= {"outside": sorted(self.outside)} if self.outside else {}
        manifest |= {"launch": self.launch} if self.launch else {}
        manifest |= facts | {"step": step}
        if (obstacle := self.why_incomplete()) is not None:
            manifest["incomplete"] = vars(obstacle)
        write_rank(folder, facts["rank"], tensors, manifest)


def writing_ranks(sharded: bool, group: dist.ProcessGroup | None) -> tuple[int, ...]:
    """The global ranks that write a file each, in order. Empty with no process group."""
    if not has_process_group():
        return ()
    if dist.get_rank(group) < 0:  # it is no member, so it is not told who is
        return (NO_MEMBER,)
    ranks = dist.get_process_group_ranks(dist.group.WORLD if group is None else group)
    return tuple(ranks if sharded else ranks[:1])


@contextmanager
def watch_and_save(recorder: Capture, identity: Identity, facts: dict[str, Any]) -> Iterator[None]:
    """Saves however the `with` ends, if this rank is one that writes."""
    writes = "rank" in facts
    try:
        with recorder.cleanup:
            recorder.watch()
            yield
            recorder.ends.end_capture()
            recorder.layers.settle_gradients()
    except BaseException as error:
        # A gradient may be half added up.
        if raised_in_backward(error):
            recorder.layers.forget_gradients()
        if is_out_of_memory(error) and recorder.observer.obstacle is None:
            recorder.observer.obstacle = out_of_memory("during the step")
        # The user's error matters more than one in saving, which leaves no file to mislead.
        with suppress(Exception):
            if writes:
                recorder.save(identity.folder, facts | {"raised": type(error).__name__})
        raise
    if recorder.is_discarded:
        return identity.withdraw()
    # One rank of several may run nothing that `only` selects.
    may_be_empty = (facts["world"] > 1 and recorder.names.only) or recorder.why_incomplete()
    if writes and not recorder.calls.calls and not may_be_empty:
        patterns = ", ".join(recorder.names.only)
        why = f"none that ran matches {patterns}" if patterns else "the model was never called"
        raise ShardiffError(f"no module was captured: {why}")
    if writes:
        recorder.save(identity.folder, facts)


@contextmanager
def record(
    model: nn.Module,
    folder: str | os.PathLike[str],
    only: str | Iterable[str],
    sharded: bool,
    group: dist.ProcessGroup | None,
    rename: Callable[[str], str],
    observer: Observer,
    compact: bool,
    earlier_jobs: frozenset[str | None] | None = None,
) -> Iterator[Capture]:
    """`earlier_jobs` is as for claim_folder."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"capture() takes an nn.Module, not {type(model).__name__}")
    names = Names(model, [only] if isinstance(only, str) else only, rename)
    recorder = Capture(names, observer, compact)
    ranks = writing_ranks(sharded, group)
    identity = new_identity(Path(folder).resolve(), ranks)
    global_rank, world = dist.get_rank() if ranks else 0, max(len(ranks), 1)
    facts: dict[str, Any] = {"world": world, "global_rank": global_rank}
    facts |= {"job": identity.job, "run": identity.run, "number": identity.number}
    if not ranks or global_rank in ranks:
        facts["rank"] = ranks.index(global_rank) if ranks else 0
    has_other_writers = bool(set(ranks) - {global_rank, NO_MEMBER})
    WRITERS[identity.folder] = (world if has_other_writers else 0, identity.job)
    with writing_to(identity.folder):
        identity.folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as cleanup:
        if "rank" in facts:
            claim = claim_folder(identity.folder, facts["rank"], world, identity.job, earlier_jobs)
            cleanup.enter_context(claim)
        cleanup.enter_context(watch_and_save(recorder, identity, facts))
        yield recorder
