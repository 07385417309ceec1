"""shardiff's keys in the process group's store."""

from __future__ import annotations

from pathlib import Path

import torch.distributed as dist

from shardiff.compat import FileStore, PrefixStore, Store, default_store


def has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def shared_store(topic: str) -> Store:
    """Its methods raise a RuntimeError once the rank that hosts it has ended."""
    return PrefixStore(f"shardiff/{topic}", default_store())


def remove_file_of(store: Store) -> None:
    """A FileStore does this in its destructor. A file that is left breaks the script's next run."""
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    if isinstance(store, FileStore):
        Path(store.path).unlink(missing_ok=True)  # type: ignore[attr-defined]
