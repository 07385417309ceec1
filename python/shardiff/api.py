"""shardiff.capture: the recorder, with the shadow run under it."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager

import torch.distributed as dist
from torch import nn

from shardiff.record.observer import Observer
from shardiff.record.recorder import Capture, record
from shardiff.shadow.run import ShadowRun


def capture(
    model: nn.Module,
    folder: str | os.PathLike[str],
    only: str | Iterable[str] = (),
    *,
    sharded: bool = True,
    group: dist.ProcessGroup | None = None,
    rename: Callable[[str], str] = lambda name: name,
    shadow: bool = True,
    compact: bool = False,
) -> AbstractContextManager[Capture]:
    """Captures what the model does in the `with`, into folder/rankN.safetensors.

    only: patterns of module names, such as "layers.0.*". By default, every module.
    sharded: False for an unsharded model in a distributed job. Rank 0 alone then writes it.
    group: the ranks that share the model. By default, all of them.
    rename: maps module names, where the two models spell them differently.
    shadow: repeat every operator and collective in fp64. Every rank must then enter the `with`.
    compact: store summaries only, and no operands. Layers are then not judged in sigmas.

    An earlier capture in the folder is removed, and nothing else is. If the code raises, or gets a
    signal to stop, what there is gets saved, and marked incomplete.
    """
    observer = ShadowRun() if shadow else Observer()
    return record(model, folder, only, sharded, group, rename, observer, compact)
