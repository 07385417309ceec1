"""Takes the probes that a capture has, from a run with no twins and with its compiled code."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from shardiff.compat import draw_as_eager_code_does, unobserved, without_graph_cache
from shardiff.errors import ShardiffError
from shardiff.format.folder import manifest_in, rank_files, write_rank, writing_to
from shardiff.launch.request import Request
from shardiff.launch.script_run import ScriptRun, lacks_process_group, own_rank, own_world
from shardiff.launch.summary import Saved, counted
from shardiff.plain.clock import Clock
from shardiff.plain.probes import MAY_BE_MASKED, Key, Prober
from shardiff.plain.sketches import SUMS, sketch_of
from shardiff.record.dropout import leave_dropout_out_plainly
from shardiff.tensors import as_real


def has_probes(folder: Path) -> bool:
    """Raises unless the folder has a capture that a plain run could be held to."""
    files = rank_files(folder).values() if folder.is_dir() else ()
    steps = [(manifest_in(path) or {}).get("step", {}) for path in files]
    if not steps or not all("probes" in step for step in steps):
        raise ShardiffError(f"{folder} has no capture with twins from record. Make that first")
    return any(step["probes"]["entries"] for step in steps)


class PlainProbes(Prober):
    def __init__(self, clock: Clock, entries: list[dict[str, Any]]) -> None:
        super().__init__(clock)
        self.keys: dict[Key, None] = {(e["tick"], e["kind"], e["name"]): None for e in entries}
        self.ticks = {entry["tick"] for entry in entries}
        self.sketches: dict[Key, Tensor] = {}
        self.counts: Counter[Key] = Counter()

    def add(self, key: Key, local: Tensor, region: int) -> None:
        if key in self.keys:
            sketch = sketch_of(local, key[1] in MAY_BE_MASKED)
            self.sketches[key] = sketch + self.sketches.get(key, 0)
            self.counts[key] += as_real(local).numel()

    def kind_of_state(self, name: str, local: Tensor, is_first: bool) -> str | None:
        return next(
            (k for k in ("state", "weight") if (self.clock.now, k, name) in self.keys), None
        )

    def is_written(self, argument: str, local: Tensor) -> bool:
        return (self.clock.now, "output", argument) in self.keys

    def table(self) -> Tensor:
        absent = torch.zeros(SUMS + 1, dtype=torch.float64, device="cpu")
        rows = [self.sketches.get(key, absent).cpu() for key in self.keys]
        return torch.stack(rows) if rows else absent[None][:0]


class PlainRun(ScriptRun):
    """Only dropout is left out, and the steps that the capture skipped run eagerly as they did."""

    def __init__(self, request: Request, before_exit: Callable[[], None]) -> None:
        super().__init__(request, before_exit)
        self.clock = Clock(is_eager=False)
        self.patches, self.while_skipping = ExitStack(), ExitStack()
        self.probes: PlainProbes | None = None
        self.step: dict[str, Any] = {}  # of the capture's manifest
        self.is_skipping = True

    def watch(self, cleanup: ExitStack) -> None:
        cleanup.push(self.patches)
        self.clock.watch(self, self.patches)

    @property
    def has_begun(self) -> bool:
        return self.probes is not None

    @property
    def capture_file(self) -> Path:
        return self.request.folder.parent / f"rank{own_rank()}.safetensors"

    def begin(self) -> None:
        """At the first tick at which this process knows its rank."""
        if self.probes is not None or lacks_process_group():
            return
        manifest = manifest_in(self.capture_file)
        if manifest is None or manifest["world"] != own_world():
            return
        self.step = manifest["step"]
        self.probes = PlainProbes(self.clock, self.step["probes"]["entries"])
        if any(region["draws"] for region in self.step["probes"]["regions"]):
            self.patches.enter_context(draw_as_eager_code_does())
        if self.clock.now < self.step["probes"]["eager_until"]:
            self.while_skipping.enter_context(torch.compiler.set_stance("force_eager"))

    def keep_up(self) -> None:
        """Call outside compiled code."""
        self.begin()
        if self.step and self.is_skipping and self.clock.now >= self.step["probes"]["eager_until"]:
            self.is_skipping = False
            self.while_skipping.close()
            if any(each["rate"] for each in self.step["dropouts"]):
                self.patches.enter_context(without_graph_cache())
                leave_dropout_out_plainly(self.patches)

    def probes_now(self) -> PlainProbes | None:
        is_due = self.probes is not None and self.clock.now in self.probes.ticks
        return self.probes if is_due and not self.is_saved else None

    def enter_region(self) -> None:
        self.keep_up()

    def leave_region(self, function: Any, arguments: Any, result: Any) -> None:
        if (probes := self.probes_now()) is not None:
            with unobserved():
                probes.take_region(arguments, result)
                self.take_random_states()
        self.after_tick()

    def take_random_states(self) -> None:
        """The capture drew dropout's masks, and compiled code that has none draws less."""
        with safe_open(self.capture_file, "pt") as file:
            for device, module in (("cpu", torch), ("cuda", torch.cuda)):
                name = f"/random_state/{self.clock.now}/{device}"
                if name in file.keys():  # noqa: SIM118
                    module.set_rng_state(file.get_tensor(name))

    def before_backward(self, roots: list[Tensor], is_nested: bool, hooks: ExitStack) -> None:
        if not self.clock.is_in_region:
            self.keep_up()
        if (probes := self.probes_now()) is not None:
            with unobserved():
                probes.take_losses([] if is_nested else roots)
                probes.hook_gradients(roots, lambda _node, label: label, hooks)

    def after_backward(self) -> None:
        if not self.clock.is_in_region:
            self.after_tick()

    def after_tick(self) -> None:
        self.keep_up()
        if self.is_saved or not self.step:
            return
        last = self.step["probes"]["last_tick"]
        self.tell_progress(f"{100 * min(self.clock.now, last) // max(last, 1)}%")
        if self.clock.now >= last:
            self.finish()
            assert self.ending is not None
            self.ending.stop()

    def finish(self, error: BaseException | None = None) -> None:
        if self.is_saved or error is not None or (self.has_workers and not self.has_begun):
            return
        self.begin()
        if (probes := self.probes) is None:
            return
        counts = [probes.counts[key] for key in probes.keys]
        manifest = {
            "plain_run_of": self.step["probes"]["id"],
            "world": own_world(),
            "counts": counts,
        }

        def save() -> str:
            with writing_to(self.request.folder):
                self.request.folder.mkdir(exist_ok=True)
            write_rank(self.request.folder, own_rank(), {"/probes": probes.table()}, manifest)
            return ""

        work = counted(len(probes.sketches), "tensor")
        self.end_with(Saved(model="the plain run", modules=[], work=work, size=0, failure=""), save)
