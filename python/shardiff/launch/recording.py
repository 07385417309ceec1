"""When the capture of a script begins and ends. passes.py tells it what the script does."""

from __future__ import annotations

import re
import sys
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from shardiff.errors import ShardiffError
from shardiff.follow.following import Following
from shardiff.format.schema import Phase
from shardiff.launch.fewer_layers import what_was_left_out
from shardiff.launch.giving_up import GivingUp
from shardiff.launch.last_step import LastStep
from shardiff.launch.model_search import (
    has_parameters,
    module_of_class,
    trained_model,
    whole_around,
)
from shardiff.launch.passes import PassWatch
from shardiff.launch.request import Request
from shardiff.launch.script_run import ScriptRun, lacks_process_group, own_rank
from shardiff.launch.seeds import FIRST_SEED
from shardiff.launch.summary import saved_by
from shardiff.plain.captured import CapturedProbes, WhileCaptured
from shardiff.plain.clock import Clock
from shardiff.record.dropout import leave_dropout_out
from shardiff.record.names import Names
from shardiff.record.observer import Observer
from shardiff.record.obstacles import stopped_by
from shardiff.record.progress import held_by
from shardiff.record.recorder import Capture, record
from shardiff.record.room import lack_of_room
from shardiff.rendezvous.presence import note_delay
from shardiff.shadow.run import ShadowRun

WARM_UP = re.compile(r"dummy_run|profile_run|warm(ing)?_?up")


def close(stack: ExitStack, error: BaseException | None) -> None:
    """As the end of a `with` does, which `error` may have ended."""
    if error is None:
        stack.close()
    else:
        stack.__exit__(type(error), error, error.__traceback__)


def is_warm_up() -> bool:
    """Whether an engine is measuring its memory or warming its kernels up, on made-up tokens."""
    # From its caller on, since this function's own name would match.
    callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return not torch.is_grad_enabled() and any(map(WARM_UP.search, callers))


class Recording(ScriptRun):
    """The shadow run may begin before the capture and outlive it, for the other ranks' sake."""

    def __init__(self, request: Request, before_exit: Callable[[], None]) -> None:
        super().__init__(request, before_exit)
        self.clock = Clock(is_eager=True)
        self.eager_until = 0  # the tick at which the last step was skipped
        self.giving_up = GivingUp(before_exit)
        self.last_step = LastStep()
        self.following: Following | None = None
        self.skipped = 0  # steps
        self.has_updated = False  # since the last pass, while steps are skipped
        self.optimizers: WeakValueDictionary[int, Optimizer] = WeakValueDictionary()
        self.optimizer_count = 0
        self.has_new_optimizer = False
        self.shadow_exit, self.capture_exit = ExitStack(), ExitStack()
        self.observer: Observer | None = None
        self.capture: Capture | None = None
        self.modules: set[int] = set()
        self.is_guessed = False  # neither an optimizer nor the user chose the model
        self.has_trained = False  # a captured pass was one that can have gradients
        self.has_left = False
        self.probes: CapturedProbes | None = None  # of that capture

    def watch(self, cleanup: ExitStack) -> None:
        passes = PassWatch(self)
        passes.install(cleanup)
        self.clock.watch(WhileCaptured(lambda: self.probes if self.capture else None), cleanup)
        job = self.request.job
        if job is not None and (job.leads or job.follows > 1):
            self.following = Following(job, lambda: passes.depth > 0)
            self.following.readers.twin_of = self.twin_of
            self.following.watch(cleanup)

    @property
    def has_begun(self) -> bool:
        return self.capture is not None

    def twin_of(self, local: Tensor) -> Tensor | None:
        return None if self.observer is None else self.observer.twin(local)

    def is_setting_up(self) -> bool:
        """Until a gradient arrives, what has run may have been a trial or an evaluation."""
        ends = None if self.capture is None else self.capture.ends
        return ends is None or not (
            ends.gradients.arrived or ends.has_updated or ends.observer.step
        )

    def note_optimizer(self, optimizer: Optimizer) -> None:
        self.optimizers[self.optimizer_count] = optimizer
        self.optimizer_count += 1
        self.has_new_optimizer = True
        if self.following is not None:
            self.following.begin_training()

    def is_complete(self, capture: Capture) -> bool:
        return capture.ends.starts.progress.is_complete(
            capture.ends.starts.shards(), self.optimizers.values()
        )

    def is_skipping(self) -> bool:
        """Call between two passes."""
        if self.has_updated and self.skipped < self.request.skip:
            self.skipped, self.eager_until = self.skipped + 1, self.clock.now
        self.has_updated = False
        return self.skipped < self.request.skip

    def after_update(self) -> None:
        self.has_updated = True
        if self.capture is not None:
            self.tell_progress(f"step {self.capture.updated_steps()}")
        if self.capture is not None and self.request.steps is None:
            self.last_step.tell(self.capture.updated_steps(), self.is_complete(self.capture))

    def has_its_steps(self) -> bool:
        """Call between two passes."""
        capture = self.capture
        if capture is None or self.request.steps is not None:
            return capture is not None and capture.updated_steps() >= (self.request.steps or 0)
        return capture.ends.has_updated and self.last_step.is_last(
            capture.updated_steps(), self.is_complete(capture)
        )

    def begin_shadow(self) -> None:
        """Also before a receive, which is how a later stage of a pipeline begins its step."""
        if self.is_saved or self.has_left or lacks_process_group():
            return
        if self.following is not None:
            self.following.begin_shadow()
        if self.is_skipping():
            return
        self.giving_up.listen()
        # Since an earlier pass, the model may have been cast, loaded or sharded.
        if self.has_new_optimizer and self.is_setting_up():
            self.discard_capture()
            self.end_shadow()
        self.has_new_optimizer = False
        if self.observer is None:
            self.observer = ShadowRun() if self.request.shadow else Observer()
            self.observer.on_obstacle = lambda obstacle: self.give_up(str(obstacle))
            self.shadow_exit.enter_context(self.observer.active())
            leave_dropout_out(self.observer, self.shadow_exit)

    def is_early_evaluation(self, module: nn.Module) -> bool:
        """It may take hundreds of passes, which training would then drop."""
        if self.request.job is None or self.observer is not None:
            return False
        is_evaluation = not module.training and not torch.is_grad_enabled()
        trained = held_by(self.optimizers.values()) if is_evaluation else set()
        return not trained.isdisjoint(map(id, module.parameters()))

    def before_pass(self, module: nn.Module) -> None:
        """Before each call of a module that is inside no other."""
        is_over = self.is_saved or self.has_left
        if is_over or not (id(module) in self.modules or has_parameters(module)):
            return
        if self.has_its_steps():
            self.finish()
            assert self.ending is not None
            return self.ending.stop()
        if self.is_early_evaluation(module) or (self.observer is None and is_warm_up()):
            return note_delay()
        self.begin_shadow()
        trains = torch.is_grad_enabled() and any(p.requires_grad for p in module.parameters())
        if self.following is not None:
            self.keep_following(self.following, trains)
        if trains and not self.has_trained and self.is_setting_up():
            self.discard_capture()
        if self.capture is None and self.observer is not None:
            try:
                self.begin_capture(module)
            except ShardiffError as error:
                self.give_up(str(error))
        if self.capture is None:
            self.passed_over.add(type(module).__name__)
        elif id(module) in self.modules:
            self.has_trained |= trains
        elif self.is_guessed and (trains or not self.has_trained):
            self.capture.outside.add(type(module).__name__)

    def keep_following(self, following: Following, trains: bool) -> None:
        if trains and following.takes_more_passes():
            self.give_up("the reference takes more passes for a step than a rank does")
        observer = self.observer
        is_new_batch = observer is not None and observer.graph.phase is Phase.AFTER_BACKWARD
        if observer is not None and is_new_batch and following.begins_a_ranks_first_pass():
            observer.take_new_data_as_exact()

    def give_up(self, reason: str) -> None:
        """The script would get an error, and might catch it, or save on its way out."""
        if not self.is_saved:
            self.giving_up.give_up(reason)

    def begin_capture(self, called: nn.Module) -> None:
        request = self.request
        if request.model is not None:
            model = module_of_class(called, request.model)
        else:
            model = trained_model(called, list(self.optimizers.values()))
            self.is_guessed = model is None
            model = whole_around(called) if model is None else model
        if model is None or self.observer is None:
            return
        self.modules = set(map(id, model.modules()))
        self.before_capture()
        if request.shadow and torch.is_grad_enabled() and self.optimizers:
            # Its gradient and its update, and two moments unless it may have none.
            has_moments = any("betas" in each.defaults for each in self.optimizers.values())
            if (obstacle := lack_of_room(model, 4 if has_moments else 2)) is not None:
                raise ShardiffError(str(obstacle))
        if request.job is not None:
            request.job.begin_capture(own_rank())
        names = Names(model, (), request.rename)
        if self.following is not None and self.following.exchange_weights(names):
            # The shadow run would take those writes for a raw kernel's.
            self.end_shadow()
            self.begin_shadow()
        self.capture = self.capture_exit.enter_context(
            record(
                model,
                request.folder,
                request.only,
                sharded=True,
                group=None,
                rename=request.rename,
                observer=self.observer,
                compact=request.compact,
                earlier_jobs=request.earlier_jobs,
            )
        )
        self.capture.is_open_ended = request.steps is None
        if request.shadow:
            self.probes = CapturedProbes(self.clock, self.capture, self.eager_until)
            self.capture.more_recorders.append(self.probes)

    def discard_capture(self) -> None:
        if self.capture is not None:
            self.capture.is_discarded = True
            self.capture_exit.close()
            self.capture.observer.forget_calls()
        self.capture, self.modules, self.has_trained = None, set(), False

    def save_if_serving(self) -> None:
        if self.is_setting_up() and not self.has_trained:
            self.finish()

    def leave(self) -> None:
        self.has_left = True
        self.discard_capture()
        self.end_shadow()

    def facts_for_the_judge(self, capture: Capture) -> dict[str, Any]:
        job, adjusted = self.request.job, {}
        facts: dict[str, Any] = {"skipped": self.skipped, "verified": job is not None}
        facts["repeated"] = job is not None and job.is_repeated
        if torch.initial_seed() == FIRST_SEED + own_rank():
            adjusted["seeds"] = "The script does not seed PyTorch, so each rank was given a seed."
        if self.observer is not None and any(each["rate"] for each in self.observer.dropouts):
            adjusted["dropout"] = "Dropout's masks were drawn and compared, but not applied."
        if self.request.layers is not None:
            adjusted["layers"] = what_was_left_out(capture.names.modules[0][1])
        if self.following is not None:
            facts, adjusted = (
                facts | self.following.trail.facts,
                adjusted | self.following.trail.adjusted,
            )
        return facts | {"adjusted": [{"what": k, "detail": v} for k, v in adjusted.items()]}

    def finish(self, error: BaseException | None = None) -> None:
        """Saves the capture, as incomplete if the script raised `error`."""
        capture, self.capture = self.capture, None
        self.giving_up.stop_listening()
        if capture is None:
            return
        if error is not None:
            return close(self.capture_exit, error)
        steps = self.request.steps or 1
        saved = saved_by(capture, steps)
        if self.signals and capture.updated_steps() < steps:
            capture.observer.obstacle = stopped_by(self.signals[0])
        capture.launch = self.facts_for_the_judge(capture)
        self.tell_progress("saving")

        def save() -> str:
            self.capture_exit.close()
            return str(capture.why_incomplete() or "")

        self.end_with(saved, save)

    def close(self, error: BaseException | None) -> None:
        self.end_shadow(error)

    def end_shadow(self, error: BaseException | None = None) -> None:
        """After an `error` the twins' messages are not awaited, since some may never come."""
        self.observer = None
        with suppress(dist.DistError):  # the rank that hosts the store has ended
            close(self.shadow_exit, error)
