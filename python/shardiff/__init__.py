"""Tell a bug from rounding in a sharded PyTorch training step.

with shardiff.capture(model, "runs/sharded"):
    train()
shardiff.assert_same("runs/full", "runs/sharded")
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from shardiff.binary import assert_same, check, verify
from shardiff.errors import ShardiffError

if TYPE_CHECKING:
    from shardiff.api import capture
    from shardiff.shadow.wide_forms import wide_form

__all__ = ["ShardiffError", "assert_same", "capture", "check", "verify", "wide_form"]

# These import torch, which a script that only checks does not need.
_LAZY = {"capture": "shardiff.api", "wide_form": "shardiff.shadow.wide_forms"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'shardiff' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
