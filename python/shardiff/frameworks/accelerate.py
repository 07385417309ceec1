"""Accelerate's offloading, which loads a module's weights after every hook has run."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import Any
from unittest.mock import patch

from torch import nn


def call_when_loaded(module: nn.Module, see: Callable[[], None], cleanup: ExitStack) -> None:
    """Accelerate replaces forward(), and calls the original under another name."""
    original = vars(module).get("_old_forward")
    if original is None:
        return

    @wraps(original)
    def forward(*args: Any, **kwargs: Any) -> Any:
        see()
        return original(*args, **kwargs)

    cleanup.enter_context(patch.object(module, "_old_forward", forward))
