"""Record a PyTorch model's training step, for `shardiff check`.

    from shardiff_capture import capture

    with capture(model, "captures/sharded"):
        model(batch).sum().backward()

Do the same for the unsharded model, then run `shardiff check captures/full captures/sharded`.
This is shardiff.capture without the shadow run. It only reads: it adds nothing to the autograd
graph, and runs no collective. Needs torch and safetensors.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager

import torch.distributed as dist
from shardiff.observer import Observer
from shardiff.recorder import Capture, record
from torch import nn


def capture(
    model: nn.Module,
    folder: str | os.PathLike[str],
    only: str | Iterable[str] = (),
    *,
    sharded: bool = True,
    group: dist.ProcessGroup | None = None,
    rename: Callable[[str], str] = lambda name: name,
) -> AbstractContextManager[Capture]:
    """Captures what the model does in the `with`, into folder/rankN.safetensors.

    only: patterns of module names, such as "layers.0.*". By default, every module.
    sharded: False for an unsharded model in a distributed job. Rank 0 alone then writes it.
    group: the ranks that share the model. By default, all of them.
    rename: maps module names, where the two models spell them differently.

    An earlier capture in the folder is removed, and nothing else is. If the code raises, or gets a
    signal to stop, what there is gets saved, and marked incomplete.
    """
    return record(model, folder, only, sharded, group, rename, Observer(), compact=False)
