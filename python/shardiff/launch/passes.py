"""The patches through which a Recording hears of passes and optimizers."""

from __future__ import annotations

import threading
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from shardiff.compat import MODULE_CALL, in_backward
from shardiff.shadow.escapes import wrap_attribute

if TYPE_CHECKING:
    from shardiff.launch.recording import Recording


class PassWatch:
    def __init__(self, recording: Recording) -> None:
        self.recording, self.thread = recording, threading.current_thread()
        self.depth = 0

    def install(self, cleanup: ExitStack) -> None:
        wrap = partial(wrap_attribute, cleanup)
        # A global hook would be too late: a call lists its hooks before it runs the first.
        wrap(nn.Module, MODULE_CALL, self.call_module)
        wrap(torch.optim.Optimizer, "__init__", self.make_optimizer)
        hook = register_optimizer_step_post_hook(lambda *_: self.recording.after_update())
        cleanup.callback(hook.remove)
        wrap(dist.ProcessGroup, "recv", self.receive)
        wrap(dist.ProcessGroup, "recv_anysource", self.receive)
        # Dynamo would trace the patch, and a capture runs compiled code eagerly anyway.
        cleanup.enter_context(torch.compiler.set_stance("force_eager"))

    def is_between_passes(self) -> bool:
        return not self.depth and threading.current_thread() is self.thread and not in_backward()

    def call_module(self, original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not self.depth and not in_backward() and self.may_take_over(module):
            self.thread = threading.current_thread()
        if not self.is_between_passes():
            return original(module, *args, **kwargs)
        with self.recording.in_pass:
            return self.run_pass(original, module, args, kwargs)

    def may_take_over(self, module: nn.Module) -> bool:
        """An engine may run its model in a thread. In training, such a thread prepares data."""
        recording = self.recording
        if threading.current_thread() is threading.main_thread():
            return True
        is_serving = not torch.is_grad_enabled() and not recording.optimizers
        return is_serving and (not recording.has_begun or id(module) in recording.modules)

    def run_pass(self, original: Any, module: nn.Module, args: Any, kwargs: Any) -> Any:
        following = self.recording.following
        self.recording.before_pass(module)
        if following is not None:
            following.readers.before_module(module, (args, kwargs))
        self.depth += 1
        try:
            result = original(module, *args, **kwargs)
        finally:
            self.depth -= 1
        if following is not None:
            following.readers.after_module(result)
        return result

    def make_optimizer(self, original: Any, optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        self.recording.note_optimizer(optimizer)

    def receive(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.is_between_passes():
            self.recording.begin_shadow()
        return original(*args, **kwargs)
