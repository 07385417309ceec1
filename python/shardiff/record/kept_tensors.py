"""What a step leaves behind besides its parameters: buffers, and state outside the model."""

from __future__ import annotations

import torch
from torch import Tensor

from shardiff.compat import storage_key
from shardiff.frameworks.dtensor import local_part, partial_sum_of
from shardiff.record.end_results import EndResults, Start
from shardiff.record.local_parameters import local_shards
from shardiff.record.names import Names
from shardiff.record.observer import Observer
from shardiff.tensors import has_values


class KeptTensors:
    def __init__(self, names: Names, observer: Observer, results: EndResults) -> None:
        self.names, self.observer, self.results = names, observer, results
        self.latest: dict[str, int] = {}  # each buffer's row. One that has not changed gets no new

    def note_start(self, name: str, start: Start) -> None:
        self.latest[name] = start.number

    def add(self, role: str, names: list[str], local: Tensor, unless_like: int | None) -> int:
        twin = self.observer.twin(local)
        facts = {"role": role, "names": names, "inputs": sorted(self.observer.sources(local))}
        return self.results.add_state(local, twin, facts, unless_like)

    def record_input_gradients(self, inputs: list[Tensor]) -> None:
        """As the caller's own code has left them. An input is known by the norm of its values."""
        for leaf in () if self.names.only else inputs:
            if leaf.grad is None or partial_sum_of(leaf.grad)[0] or not leaf.is_floating_point():
                continue
            values, gradient = local_part(leaf).detach(), local_part(leaf.grad).detach()
            if has_values(values) and has_values(gradient) and gradient.numel():
                twin = self.observer.twin(values)
                norm = torch.linalg.vector_norm(
                    values if twin is None else twin, dtype=torch.float64
                )
                row = self.add("input", [""], gradient, None)
                self.results.entries[row]["input_squares"] = float(norm.square().nan_to_num(0, 0))

    def record(self, has_trained: bool) -> None:
        """At a step's end, with the modes off."""
        of_the_model = set()
        for shard in local_shards(self.names, buffers=True):
            name, local = shard.names[0], local_part(shard.tensor).detach()
            if has_values(local) and local.numel():
                of_the_model.add(storage_key(local))
                self.latest[name] = self.add("buffer", shard.names, local, self.latest.get(name))
        # In inference, what is carried is a cache, which each engine lays out in its own way.
        for role, parameter, tensor in self.observer.kept_states() if has_trained else ():
            is_wanted = role == "average" or not self.names.only
            is_known = (
                storage_key(tensor) in of_the_model
                or self.observer.parameter_at(tensor) is not None
            )
            if is_wanted and not is_known:
                self.add(role, [parameter], tensor, None)
