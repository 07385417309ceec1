"""The numbers that backward() is called on, with their twins."""

from __future__ import annotations

import math
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

from torch import Tensor

from shardiff.compat import in_backward, unobserved
from shardiff.frameworks.dtensor import local_part
from shardiff.record.observer import Observer
from shardiff.tensors import dtype_name, has_values


class LossRecorder:
    def __init__(self, observer: Observer, cleanup: ExitStack) -> None:
        self.observer, self.cleanup = observer, cleanup
        self.entries: list[dict[str, Any]] = []
        self.incomplete_steps: set[int] = set()  # in which backward() had more than a finite number

    def watch(self) -> None:
        original = Tensor.backward
        running: list[Tensor] = []  # under a function mode, backward() calls itself

        def backward(loss: Tensor, *args: Any, **kwargs: Any) -> Any:
            if not running and not in_backward():
                self.note(loss)
                if (args[0] if args else kwargs.get("gradient")) is not None:
                    self.incomplete_steps.add(self.observer.step)
            running.append(loss)
            try:
                return original(loss, *args, **kwargs)  # type: ignore[no-untyped-call]
            finally:
                running.pop()

        self.cleanup.enter_context(patch.object(Tensor, "backward", backward))

    def note(self, loss: Tensor) -> None:
        with unobserved():
            local = local_part(loss).detach()
            if not has_values(local) or local.numel() != 1 or not local.is_floating_point():
                return self.incomplete_steps.add(self.observer.step)
            twin = self.observer.twin(local)
            real, exact = float(local), float(local if twin is None else twin)
            inputs = sorted(self.observer.sources(local))
        if math.isfinite(real) and math.isfinite(exact):
            facts = {"dtype": dtype_name(local.dtype), "inputs": inputs}
            self.entries.append({"step": self.observer.step, "real": real, "twin": exact} | facts)
        else:
            self.incomplete_steps.add(self.observer.step)

    def contents(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """A loss may leave out what a tensor's gradient, or another rank's shards, bring in."""
        partial = self.incomplete_steps | self.observer.steps_with_penalty
        return {"losses": [e | {"complete": e["step"] not in partial} for e in self.entries]}, {}
