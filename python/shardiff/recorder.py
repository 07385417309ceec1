"""One rank's capture, from entering the `with` to its file."""

from __future__ import annotations

import math
import os
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from shardiff.attentions import AttentionRecorder
from shardiff.axes import named_axes
from shardiff.calls import CallRecorder
from shardiff.ends import EndRecorder
from shardiff.folder import remove_earlier_files, write_rank
from shardiff.layers import LayerRecorder
from shardiff.ledger import CAPTURES_BEGUN, WRITERS
from shardiff.losses import LossRecorder
from shardiff.names import Names
from shardiff.observer import Observer
from shardiff.settings import torch_settings
from shardiff.tensors import unobserved

FORMAT = 2
COMPILED_NOTE = (
    "Compiled code ran eagerly while it was captured, so its own kernels were not tested."
)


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
        self.calls = CallRecorder(names, observer, self.cleanup)
        self.ends = EndRecorder(names, observer, self.cleanup)
        self.layers = LayerRecorder(names, observer, self.cleanup)
        self.attentions = AttentionRecorder(self.calls)
        self.losses = LossRecorder(observer, self.cleanup)
        observer.note_attention = self.attentions.note
        self.calls.before_pass = self.ends.before_pass
        self.layers.note_in_use = self.ends.note_in_use
        self.ends.before_update = self.layers.settle_gradients

    def watch(self) -> None:
        self.cleanup.enter_context(self.observer.active())
        # Dynamo cannot trace the hooks. Under a mode it skips frames, or raises for a full graph.
        if (self.observer.has_twins or self.is_compiled()) and hasattr(
            torch.compiler, "set_stance"
        ):
            self.cleanup.enter_context(torch.compiler.set_stance("force_eager"))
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
        return any("_orig_mod" in module._modules for _, module in self.names.wrappers) or any(
            module._compiled_call_impl is not None for _, module in self.names.modules
        )

    @unobserved()  # the shadow run of a recorded script outlives its capture
    def save(self, path: Path, facts: dict[str, Any]) -> None:
        manifest, tensors = self.layers.contents()
        manifest["notes"] += [COMPILED_NOTE] * self.is_compiled()
        step = {
            "twins": self.observer.has_twins,
            "compact": self.compact,
            "events": [vars(event) for event in self.observer.events],
            "groups": sorted(self.observer.groups),
            "axes": named_axes(self.names),
            "losses": self.losses.entries,
        }
        for recorder in (self.calls, self.ends, self.attentions):
            entries, summaries = recorder.contents()
            step, tensors = step | entries, tensors | summaries
        manifest |= {"format": FORMAT, "settings": torch_settings(), "only": self.names.only}
        manifest |= {"outside": sorted(self.outside)} if self.outside else {}
        manifest |= facts | {"step": step}
        write_rank(path, tensors, manifest)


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
) -> Iterator[Capture]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"capture() takes an nn.Module, not {type(model).__name__}")
    distributed = dist.is_available() and dist.is_initialized()
    rank = dist.get_rank(group) if distributed else 0
    world = dist.get_world_size(group) if distributed and sharded else 1
    path = Path(folder).resolve() / f"rank{rank}.safetensors"
    path.parent.mkdir(parents=True, exist_ok=True)
    writes = 0 <= rank < world
    if rank >= 0:
        remove_earlier_files(path.parent, rank, world)
    CAPTURES_BEGUN[path.parent] += 1
    WRITERS[path.parent] = 0 if (rank, world) == (0, 1) else world
    facts: dict[str, Any] = {"world": world, "number": CAPTURES_BEGUN[path.parent]}
    facts["global_rank"] = dist.get_rank() if distributed else 0
    recorder = Capture(
        Names(model, [only] if isinstance(only, str) else only, rename), observer, compact
    )
    try:
        with recorder.cleanup:
            recorder.watch()
            yield recorder
            recorder.ends.end_step()
            recorder.layers.settle_gradients()
    except BaseException as error:
        # A gradient may be half added up.
        if raised_in_backward(error):
            recorder.layers.forget_gradients()
        # The user's error matters more than one in saving, which leaves no file to mislead.
        with suppress(Exception):
            if writes:
                recorder.save(path, facts | {"raised": type(error).__name__})
        raise
    if recorder.is_discarded:
        CAPTURES_BEGUN[path.parent] -= 1
        return
    # One rank of several may run nothing that `only` selects.
    if writes and not recorder.calls.calls and not (world > 1 and recorder.names.only):
        patterns = ", ".join(recorder.names.only)
        why = f"none that ran matches {patterns}" if patterns else "the model was never called"
        raise RuntimeError(f"no module was captured: {why}")
    if writes:
        recorder.save(path, facts)
