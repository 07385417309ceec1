"""The reference takes the random numbers that the ranks drew while training.

Noise, time steps, masks and the indices of a batch are drawn for each sample, so they are data.
A draw is known by its line, and by how many that line has made before.
"""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardiff.compat import in_backward, is_mode_enabled, unobserved
from shardiff.follow.trail import Items, Trail, distinct
from shardiff.format.schema import Frame
from shardiff.record.source_lines import users_frames
from shardiff.shadow.escapes import wrap_attribute
from shardiff.tensors import has_values

OF_TORCH = [
    "rand",
    "randn",
    "randint",
    "rand_like",
    "randn_like",
    "randint_like",
    "randperm",
    "normal",
]
IN_PLACE = ["bernoulli_", "normal_", "uniform_", "exponential_", "random_"]
OF_NUMPY = [
    "rand",
    "randn",
    "randint",
    "random",
    "normal",
    "uniform",
    "choice",
    "standard_normal",
    "permutation",
]
PERMUTATIONS = ("randperm", "permutation")  # two of these do not make a longer one
FEWEST_TELLING = 16  # elements. Fewer may be equal by chance


def is_noise(name: str) -> bool:
    return "randn" in name or "normal" in name


def is_for_a_sampler() -> bool:
    """Its batches are followed, so its seed and its order need not be."""
    packages = (
        str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(sys._getframe())
    )
    return next(name for name in packages if not name.startswith("shardiff.")).startswith(
        "torch.utils.data"
    )


def joined_to(shape: torch.Size, parts: list[Tensor]) -> tuple[Tensor, int] | None:
    """With the one dimension along which they make that shape."""
    if any(part.dim() != len(shape) for part in parts):
        return None
    cuts = {d for part in parts for d, size in enumerate(shape) if part.shape[d] != size}
    dim = min(cuts, default=0)
    fits = len(cuts) == 1 and sum(part.shape[dim] for part in parts) == shape[dim]
    return (torch.cat(parts, dim), dim) if fits else None


class Draws:
    def __init__(self, trail: Trail, is_loading: Callable[[], bool]) -> None:
        self.trail, self.is_loading = trail, is_loading
        self.is_in_model: Callable[[], bool] = lambda: False
        self.before_use: Callable[[str, Any], None] = lambda _user, _arguments: None
        self.has_passes = False  # before the first, a write in place may be a weight's start
        self.process = os.getpid()
        self.lines: list[str] = []

    def watch(self, cleanup: ExitStack) -> None:
        for name in OF_TORCH:
            wrap_attribute(cleanup, torch, name, partial(self.new_tensor, name))
        for name in IN_PLACE:
            wrap_attribute(cleanup, Tensor, name, partial(self.in_place, name))
        numpy_random = sys.modules.get("numpy.random")
        for name in OF_NUMPY if numpy_random else ():
            wrap_attribute(cleanup, numpy_random, name, partial(self.new_array, name))

    def is_watching(self) -> bool:
        is_own = os.getpid() == self.process and is_mode_enabled() and not self.is_loading()
        return is_own and (self.trail.leads or self.trail.follows)

    def new_tensor(self, name: str, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
        # Numbers that depend on a tensor's values would hide a fault in those.
        takes_values = given and not name.endswith("_like")
        if not self.is_watching() or takes_values or not all(map(has_values, given)):
            return original(*args, **kwargs)
        self.before_use(name, given)
        with unobserved():
            own = original(*args, **kwargs)
        taken = self.exchange(name, own, may_grow=not given)
        if taken is None:  # so that the capture knows it to be random
            return original(*args, **kwargs)
        with unobserved():
            return taken.to(own).requires_grad_(own.requires_grad)

    def in_place(
        self, name: str, original: Any, target: Tensor, /, *args: Any, **kwargs: Any
    ) -> Any:
        takes_values = any(isinstance(each, Tensor) for each in (*args, *kwargs.values()))
        is_data = self.has_passes and has_values(target) and not target.requires_grad
        if self.is_watching() and is_data and not takes_values:
            with unobserved():
                own = original(torch.empty_like(target), *args, **kwargs)
            if (taken := self.exchange(name, own, may_grow=False)) is not None:
                return target.copy_(taken)
        return original(target, *args, **kwargs)

    def new_array(self, name: str, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        own, np = original(*args, **kwargs), sys.modules["numpy"]
        if not self.is_watching() or not isinstance(own, np.ndarray) or own.dtype.kind not in "if":
            return own
        with unobserved():
            tensor = torch.from_numpy(own.copy())
        taken = self.exchange(name, tensor, may_grow=True)
        with unobserved():
            return own if taken is None else np.from_dlpack(taken).copy()

    def exchange(self, name: str, own: Tensor, may_grow: bool) -> Tensor | None:
        """What the script gets in place of its own draw, or None if that cannot be followed."""
        frames = users_frames(sys._getframe())
        if not frames or not has_values(own) or is_for_a_sampler():
            return None
        line = f"{frames[0]['file']}:{frames[0]['line']}"
        # One rank alone may evaluate, and a checkpoint draws again.
        stream = f"{name} {line} {torch.is_grad_enabled()} {in_backward()}"
        if self.trail.leads:
            self.trail.leave(stream, own)
            return own
        number = self.trail.next_number(stream)
        with unobserved():
            if self.trail.job.in_turn:
                taken = self.in_turn(name, stream, number, frames)
            else:
                taken = self.together(name, self.trail.items(stream, number), own, may_grow, frames)
            if taken is None or (taken.shape != own.shape and not may_grow):
                return None
            is_same = taken.shape == own.shape and taken.to(own).equal(own)
        if not is_same and line not in self.lines:
            self.lines.append(line)
            listed = ", ".join(self.lines[:3]) + (" and others" if len(self.lines) > 3 else "")
            self.trail.adjusted["draws"] = (
                f"The reference took the ranks' random numbers at {listed}."
            )
        return taken

    def note_repeat(self, name: str, frames: list[Frame]) -> None:
        self.trail.facts.setdefault("same_noise" if is_noise(name) else "same_masks", frames)

    def together(
        self, name: str, items: Items, own: Tensor, may_grow: bool, frames: list[Frame]
    ) -> Tensor | None:
        trail, parts = self.trail, list(distinct(items).values())
        if len(parts) == 1 and parts[0].shape == own.shape:
            return parts[0]  # type: ignore[no-any-return]
        if not parts or not own.dim() or name in PERMUTATIONS:
            return None
        # Small draws are often equal by chance.
        of_shares = [items[rank] for rank in trail.shares if rank in items]
        for each in (of_shares, parts, list(items.values())):
            if found := joined_to(own.shape, each):
                if len(parts) == 1 and found[1] == 0 and parts[0].numel() >= FEWEST_TELLING:
                    self.note_repeat(name, frames)
                return found[0]
        # The script has drawn for the batch size that it was given.
        is_batch = len(own) == trail.share_size if trail.shares else not self.is_in_model()
        if not may_grow or not is_batch or any(part.shape != own.shape for part in parts):
            return None
        parts = of_shares if len(of_shares) > 1 else parts
        trail.note_join()
        trail.facts.setdefault("enlarged", len(parts))
        return torch.cat(parts)

    def in_turn(self, name: str, stream: str, number: int, frames: list[Frame]) -> Tensor | None:
        trail = self.trail
        ranks = list(distinct(trail.items(stream, 0)))
        if len(ranks) > 1 and not trail.shares:
            trail.shares = ranks
        passes = trail.items("passes", 0).get(0, 0)
        is_for_each_pass = len(ranks) > 1 or bool(trail.items(stream, max(passes - 1, 1)))
        turns = trail.shares if trail.shares and is_for_each_pass else ranks
        if not turns:
            return None
        taken: Tensor | None = trail.items(stream, number // len(turns)).get(
            turns[number % len(turns)]
        )
        is_telling = taken is not None and taken.numel() >= FEWEST_TELLING
        if len(ranks) == 1 < len(turns) and is_telling and len(taken) == trail.share_size:  # type: ignore[arg-type]
            self.note_repeat(name, frames)
        return taken
