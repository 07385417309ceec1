"""The reference takes the weights that the ranks drew. Loaded ones are left to be compared."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from shardiff.compat import unobserved
from shardiff.follow.drawn import Origin, Origins
from shardiff.follow.trail import Trail, distinct
from shardiff.format.schema import Placement
from shardiff.frameworks.dtensor import local_part, placement_of
from shardiff.frameworks.local_shard import LocalShard
from shardiff.frameworks.megatron import sections_of
from shardiff.record.local_parameters import local_shards
from shardiff.record.names import Names
from shardiff.tensors import has_values

SIGMAS_OF_DRAW = 6  # as the judge's kSigmasOfDraw


@dataclass
class Piece:
    values: Tensor
    placement: Placement | None
    is_flat: bool
    sections: int | None  # that are each cut among the ranks, if the framework says


def shards_by_name(names: Names, others: list[nn.Module]) -> dict[str, LocalShard]:
    """`others` are the modules beside the model, such as a teacher, the oldest first."""
    found: dict[str, LocalShard] = {}
    classes: Counter[str] = Counter()
    for each in [names, *(Names(module, (), str) for module in others)]:
        kind = type(each.modules[0][1]).__name__ if each is not names else ""
        classes[kind] += 1
        for shard in local_shards(each) + local_shards(each, buffers=True):
            if has_values(local_part(shard.tensor)):
                found[f"{kind}{classes[kind]}/{shard.names[0]}"] = shard
    return found


def values_of(shard: LocalShard) -> Tensor:
    return shard.cut(local_part(shard.tensor).detach())


def leave_weights(trail: Trail, origins: Origins, shards: dict[str, LocalShard]) -> None:
    pieces = {}
    with unobserved():
        for name, shard in shards.items():
            if origins.of(local_part(shard.tensor)) in (Origin.DRAWN, Origin.MIXED):
                values, tensor = values_of(shard).to("cpu", copy=True), shard.tensor
                is_flat = shard.run is not None
                pieces[name] = Piece(values, placement_of(tensor), is_flat, sections_of(tensor))
    trail.leave("weights", pieces, 0)


def whole_of(pieces: list[Piece], own: Tensor) -> tuple[Tensor, bool] | None:
    """In the shape of `own`, with whether its layout is a guess. None if they make no whole."""
    first = pieces[0]
    if first.placement is not None:
        whole = first.values.new_full(first.placement["whole"], math.nan)
        for piece in reversed(pieces):
            offsets = (piece.placement or first.placement)["offset"]
            box = zip(offsets, piece.values.shape, strict=True)
            whole[tuple(slice(at, at + size) for at, size in box)] = piece.values
        is_whole = whole.numel() == own.numel() and not whole.isnan().any()
        return (whole.view(own.shape), False) if is_whole else None
    if first.values.numel() == own.numel():
        return first.values.reshape(own.shape), False
    parts = list(distinct(dict(enumerate(piece.values for piece in pieces))).values())
    if sum(part.numel() for part in parts) != own.numel():
        return None
    if first.is_flat or first.values.dim() == 1 < own.dim():  # FSDP's use_orig_params
        return torch.cat(parts).view(own.shape), False
    cuts = [d for d in range(own.dim()) if first.values.shape[d : d + 1] != own.shape[d : d + 1]]
    if len(cuts) != 1 or any(part.dim() != own.dim() for part in parts):
        return None
    sections = [part.chunk(first.sections or 1, cuts[0]) for part in parts]
    in_order = [part for same in zip(*sections, strict=True) for part in same]
    return torch.cat(in_order, cuts[0]), first.sections is None


def has_same_values(whole: Tensor, own: Tensor) -> bool:
    """In any order: a weight that was drawn whole and then cut needs no following."""
    narrow = min(whole.dtype, own.dtype, key=lambda dtype: dtype.itemsize)
    a, b = (each.to("cpu", narrow).flatten() for each in (whole, own))
    return a.equal(b) or a.sort().values.equal(b.sort().values)


def is_same_distribution(whole: Tensor, own: Tensor) -> bool:
    """A shard that is drawn with its own fan-in is a fault, which following must not hide."""
    a, b = (float(torch.linalg.vector_norm(each, dtype=torch.float64)) for each in (whole, own))
    return a > 0 and b > 0 and abs(math.log(a / b)) <= SIGMAS_OF_DRAW / math.sqrt(own.numel())


def replace_copies(
    origins: Origins, changes: list[tuple[Tensor, Tensor]], skipped: set[int]
) -> None:
    """Master weights and moving averages began as copies of the old values."""
    sizes = {old.numel() for old, _ in changes}
    for storage, (origin, dtype) in list(origins.known.items()):
        if origin not in (Origin.DRAWN, Origin.MIXED) or id(storage) in skipped:
            continue
        flat = torch.empty(0, dtype=dtype, device=storage.device).set_(storage)
        for old, new in changes:
            if old.numel() > len(flat) or (len(flat) in sizes and old.numel() != len(flat)):
                continue
            wanted = old.flatten().to(flat)
            starts = flat[: len(flat) - len(wanted) + 1] == wanted[0]
            for start in starts.nonzero().flatten().tolist():
                run = flat[start : start + len(wanted)]
                if run[-1] == wanted[-1] and run.equal(wanted):
                    run.copy_(new.flatten())


def take_weights(trail: Trail, origins: Origins, shards: dict[str, LocalShard]) -> bool:
    """Returns whether it took any."""
    by_rank = trail.items("weights", 0)
    changes: list[tuple[Tensor, Tensor]] = []
    lacking: list[str] = []
    facts: dict[str, Any] = {}
    with unobserved():
        for name, shard in shards.items():
            own, origin = values_of(shard), origins.of(local_part(shard.tensor))
            pieces = [each[name] for each in by_rank.values() if name in each]
            pieces = [piece for piece in pieces if piece.values.numel()]
            found = whole_of(pieces, own) if pieces and own.numel() else None
            if found is None:
                # Too few values are a fault, such as equal shards, and are left to the judge.
                parts = distinct(dict(enumerate(piece.values for piece in pieces))).values()
                are_too_few = 0 < sum(part.numel() for part in parts) < own.numel()
                lacking += [name] * (origin is Origin.DRAWN and not are_too_few)
            elif has_same_values(found[0], own):
                continue
            elif origin is Origin.LOADED:
                facts["loaded_only_here"] = True
            elif origin is Origin.DRAWN and is_same_distribution(found[0], own):
                changes.append((own.clone(), found[0]))
                own.copy_(found[0])
                if found[1]:
                    facts.setdefault("guessed_layouts", []).append(name.partition("/")[2])
        storages = [local_part(shard.tensor).untyped_storage() for shard in shards.values()]
        replace_copies(origins, changes, set(map(id, storages)))
    trail.facts |= facts
    if changes:
        trail.facts["unfollowed_weights"] = [name.partition("/")[2] for name in lacking]
        trail.adjusted["weights"] = (
            f"The reference took {len(changes)} weights that the ranks drew."
        )
    return bool(changes)
