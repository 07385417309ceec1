"""Finds each parameter and buffer, wherever it is kept, and records its first values."""

from __future__ import annotations

from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor

from shardiff.compat import (
    storage_key,
    unobserved,
    write_count,
)
from shardiff.frameworks.dtensor import local_part, placement_of
from shardiff.frameworks.local_shard import LocalShard
from shardiff.record.end_results import EndResults, Start, narrowest_dtype
from shardiff.record.kept_tensors import KeptTensors
from shardiff.record.local_parameters import gradient_of, local_shards
from shardiff.record.names import Names, dotted
from shardiff.record.observer import SEVERAL_PARAMETERS, Observer
from shardiff.record.outside_parameters import OutsideParameters
from shardiff.record.progress import TrainingProgress
from shardiff.tensors import dtype_name, has_values

MOST_BROADCASTS = 4  # that are noted for a vector of zeros


class StartRecorder:
    def __init__(self, names: Names, observer: Observer, results: EndResults) -> None:
        self.names, self.observer, self.results = names, observer, results
        self.outside = OutsideParameters(names.modules[0][1])
        self.progress = TrainingProgress()
        self.kept = KeptTensors(names, observer, results)
        self.by_name: dict[str, Start] = {}
        self.loaded: WeakValueDictionary[str, Tensor] = WeakValueDictionary()
        self.by_storage: dict[int, list[LocalShard]] = {}

    def shards(self) -> list[LocalShard]:
        """An offloaded parameter is a placeholder between calls. What was used may still exist."""
        shards = local_shards(self.names)
        for shard in shards:
            if shard.tensor.is_meta:
                shard.tensor = self.loaded.get(shard.names[0], shard.tensor)
        return shards + self.outside.shards

    def record_starts(self) -> None:
        self.by_storage.clear()
        for kind in ("parameter", "buffer"):
            outside = self.outside.shards if kind == "parameter" else []
            for shard in local_shards(self.names, kind == "buffer") + outside:
                if shard.names[0] not in self.by_name and self.observer.step == 0:
                    self.record_start(shard, kind)
                if kind == "parameter" and has_values(local := local_part(shard.tensor)):
                    self.by_storage.setdefault(storage_key(local), []).append(shard)

    def record_start(self, shard: LocalShard, kind: str, is_late: bool = False) -> None:
        with unobserved():
            local = local_part(shard.tensor)
            if not has_values(local):
                return
            self.observer.mark_start(local, is_buffer=kind == "buffer")
            values = shard.cut(local.detach())
            start = self.results.new_start(values)
            self.by_name |= dict.fromkeys(shard.names, start)
            facts: dict[str, Any] = {"names": shard.names, "module": shard.module}
            facts["writes"] = write_count(shard.tensor)
            facts["holds"] = dtype_name(narrowest_dtype(values))
            if (placement := placement_of(shard.tensor)) is not None:
                facts["placement"] = placement
            self.results.add(kind, start, values, None, facts)
            if kind == "buffer":
                self.kept.note_start(shard.names[0], start)
            self.progress.note_start(shard, start.is_zero)
            gradient = gradient_of(shard)
            if not is_late and gradient is not None and has_values(local := local_part(gradient)):
                self.observer.expect_writes(local)
                if local.any():
                    self.observer.mark_rounded(local, "a .grad from before the capture")

    def note_in_use(self, path: str, name: str, tensor: Tensor, kind: str = "parameter") -> None:
        """Takes the first values of a parameter that had none when the capture began."""
        is_new = dotted(path, name) not in self.by_name and self.observer.step == 0
        if is_new and self.names.wants(path):
            self.record_start(LocalShard([dotted(path, name)], path, tensor), kind)
            self.loaded[dotted(path, name)] = tensor
        elif not tensor.is_meta and self.loaded.get(dotted(path, name), tensor) is not tensor:
            del self.loaded[dotted(path, name)]  # each copy gets only a part of the gradient

    def shards_in(self, local: Tensor) -> list[LocalShard]:
        """Those in its storage. After `p.data = ...`, another may have that address."""
        storage = storage_key(local)
        shards = self.by_storage.get(storage, ())
        return [shard for shard in shards if storage_key(local_part(shard.tensor)) == storage]

    def parameter_at(self, local: Tensor) -> str | None:
        if storage_key(local) not in self.by_storage:
            return None
        for shard in self.shards_in(local):
            own = local_part(shard.tensor)
            first = int(local.storage_offset() - own.storage_offset())
            if shard.run is None and 0 <= first <= own.numel() - local.numel():
                return shard.names[0]
        return SEVERAL_PARAMETERS if self.shards_in(local) else None

    def note_broadcast(self, name: str, node: int) -> None:
        """A zero bias is the same however many ranks add it, so only the graph can tell."""
        if name in self.by_name and self.by_name[name].is_zero and self.observer.step == 0:
            nodes = self.results.entries[self.by_name[name].number].setdefault("broadcast_in", [])
            nodes += [node] * (len(nodes) < MOST_BROADCASTS)
