"""Collectives as nodes of the graph: who took part in each, and when the program waited for it."""

from __future__ import annotations

from collections import Counter
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist
from torch import Tensor

from shardiff.compat import reduction_of, storage_key
from shardiff.format.schema import CollectiveEntry, Kind, Sources
from shardiff.record.graph import Graph
from shardiff.shadow.operators import Operator
from shardiff.tensors import has_values


class MessageLog:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.counts: Counter[str] = Counter()
        # A Work holds its tensors, and C++ may wait for it unseen, as DDP does.
        self.by_work: WeakKeyDictionary[dist.Work, list[CollectiveEntry]] = WeakKeyDictionary()
        self.latest: dist.Work | None = None  # kept, so that the program is given this very object
        self.by_storage: dict[int, CollectiveEntry] = {}  # the latest that writes each
        self.coalesced: list[CollectiveEntry] | None = None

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
            reduction=reduction_of(named.get("reduce_op")),
            waited=None,
        )
        self.graph.collectives.append(entry)
        return entry

    def note_start(
        self, entry: CollectiveEntry, work: dist.Work | None, received: list[Tensor]
    ) -> None:
        self.by_storage |= {storage_key(tensor): entry for tensor in received if has_values(tensor)}
        if work is None and self.coalesced is not None:
            self.coalesced.append(entry)
        else:
            self.hand_to(work, [entry])

    def begin_group(self) -> None:
        self.coalesced = []

    def end_group(self, work: dist.Work | None) -> None:
        group, self.coalesced = self.coalesced or [], None
        self.hand_to(work, group)

    def hand_to(self, work: dist.Work | None, entries: list[CollectiveEntry]) -> None:
        """With no Work, they have ended already."""
        if work is None:
            self.end(entries)
        else:
            self.by_work[work], self.latest = entries, work

    def note_wait(self, work: dist.Work) -> None:
        self.end(self.by_work.pop(work, []))

    def note_tensor_wait(self, tensor: Tensor) -> None:
        """A functional collective is waited for through its result."""
        if (entry := self.by_storage.pop(storage_key(tensor), None)) is not None:
            self.end([entry])

    def end(self, entries: list[CollectiveEntry]) -> None:
        for entry in entries:
            if entry["waited"] is None:
                entry["waited"] = len(self.graph)
