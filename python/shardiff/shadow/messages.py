"""Collectives as nodes of the graph: who took part in each, and when the program waited for it."""

from __future__ import annotations

from collections import Counter
from typing import Any

import torch.distributed as dist
from torch import Tensor

from shardiff.compat import storage_key
from shardiff.format.schema import CollectiveEntry, Kind, Sources
from shardiff.record.graph import Graph
from shardiff.shadow.operators import Operator
from shardiff.tensors import has_values


class MessageLog:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.counts: Counter[str] = Counter()
        # Each with the storages that it writes.
        self.unawaited: dict[dist.Work, list[tuple[CollectiveEntry, set[int]]]] = {}
        self.coalesced: list[tuple[CollectiveEntry, set[int]]] | None = None

    def add(
        self, operator: Operator, named: dict[str, Any], inputs: Sources, has_twins: bool
    ) -> CollectiveEntry:
        """Ranks agree on which calls have twins, so those are counted apart from the rest."""
        group = dist.ProcessGroup.unbox(named["process_group"])
        ranks, peer = dist.get_process_group_ranks(group), named.get("dst", named.get("src"))
        channel = f"{group.group_name} {'twins' if has_twins else 'plain'}"
        if operator.rule.is_point_to_point:
            peer = None if peer is None else ranks[peer]
            ends = (dist.get_rank(), peer) if operator.rule.only_sends else (peer, dist.get_rank())
            channel += f" {ends[0]}>{ends[1]} {named['tag']}"
        else:
            channel += f" {ranks[0]}"
        self.counts[channel] += 1
        entry = CollectiveEntry(
            node=self.graph.add(Kind.COLLECTIVE, operator.name, inputs),
            key=f"{channel} {self.counts[channel]}",
            group=ranks,
            peer=peer,
            sends=operator.rule.only_sends or not operator.rule.is_point_to_point,
            waited=None,
        )
        self.graph.collectives.append(entry)
        return entry

    def note_start(
        self, entry: CollectiveEntry, work: dist.Work | None, received: list[Tensor]
    ) -> None:
        pending = (entry, {storage_key(tensor) for tensor in received if has_values(tensor)})
        if work is not None:
            self.unawaited[work] = [pending]
        elif self.coalesced is not None:
            self.coalesced.append(pending)
        else:
            entry["waited"] = len(self.graph)

    def begin_group(self) -> None:
        self.coalesced = []

    def end_group(self, work: dist.Work | None) -> None:
        group, self.coalesced = self.coalesced or [], None
        if work is not None:
            self.unawaited[work] = group
        for entry, _ in group if work is None else ():
            entry["waited"] = len(self.graph)

    def note_wait(self, work: dist.Work) -> None:
        for entry, _ in self.unawaited.pop(work, ()):
            entry["waited"] = len(self.graph)

    def note_tensor_wait(self, tensor: Tensor) -> None:
        """A functional collective is waited for through its result."""
        for work, pending in list(self.unawaited.items()):
            if any(storage_key(tensor) in storages for _, storages in pending):
                self.note_wait(work)

    def forget_works(self) -> None:
        """A Work holds its tensors, and C++ may have waited for it unseen, as DDP does."""
        self.unawaited.clear()
