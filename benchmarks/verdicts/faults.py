"""Faults, planted in PyTorch code that shares nothing with shardiff's --inject."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from random import Random

import torch
from kernels import FORMS, Case, correct_case, rank_results, results, ring
from layers import CUTS, SUMMED, Layer, Tensors
from torch import Tensor

# Each with the key of the report's power for it.
EXTENTS = {"one element": "element", "one row": "row", "one rank": "shard", "everything": "whole"}


class Sharded:
    """A layer on ranks, with each result kept wide until its last rounding."""

    def __init__(self, layer: Layer, sharding: str, ranks: int) -> None:
        self.layer, self.sharding = layer, sharding
        form = "native" if layer.kind == "linear" else "widened"
        self.plain = correct_case(layer, sharding, ranks, (form, form), "ring")
        self.shards = layer.shards(sharding, ranks)
        self.summed = SUMMED[sharding][0]
        self.wide = self.computed(self.shards)

    def computed(self, shards: list[Tensors], eps: float | None = None) -> list[Tensors]:
        wide = [{name: t.float() for name, t in shard.items()} for shard in shards]
        return rank_results(
            FORMS[self.layer.kind]["native"], wide, self.sharding, eps or self.layer.eps
        )

    def total(self, parts: list[Tensor]) -> Tensor:
        """A ring in the layer's dtype, before its last sum is rounded."""
        *first, last = (part.to(self.layer.dtype) for part in parts)
        return ring(first).double() + last if first else parts[0].double()

    def partials(self) -> list[Tensor]:
        return [own[self.summed] for own in self.wide]

    def summed_up(self, computed: list[Tensors]) -> list[Tensors]:
        names = [name for name in SUMMED[self.sharding] if name in computed[0]]
        totals = {name: self.total([own[name] for own in computed]) for name in names}
        return [own | totals for own in computed]

    def case(
        self, changes: list[Tensors] | None = None, shards: list[Tensors] | None = None
    ) -> Case:
        """With `changes` in place of each rank's results, or computed from other shards."""
        computed = self.summed_up(self.computed(shards) if shards else self.wide)
        ranks = [
            shard | {name: t.to(self.layer.dtype) for name, t in (own | change).items()}
            for shard, own, change in zip(
                shards or self.shards, computed, changes or [{}] * len(computed), strict=True
            )
        ]
        return replace(self.plain, ranks=ranks)

    def with_total(self, total: Tensor) -> Case:
        return self.case([{self.summed: total}] * len(self.shards))


def scale_fault(job: Sharded, name: str, extent: str, size: float, dice: Random) -> Case:
    """One element is off by `size` times the rms value, and a larger part by that share."""
    pieces = [own[name].double() for own in job.summed_up(job.wide) if name in own]
    dim = CUTS[job.sharding].get(name)
    whole = (pieces[0] if dim is None else torch.cat(pieces, dim)).clone()
    change = dice.choice([-size, size])
    matrix = whole.view(-1, whole.shape[-1])
    if extent == "one element":
        whole.view(-1)[dice.randrange(whole.numel())] += change * whole.square().mean().sqrt()
    elif extent == "one row":
        matrix[dice.choice(matrix.any(1).nonzero().flatten().tolist())] *= 1 + change
    elif extent == "one rank" and dim is not None:
        dice.choice([part for part in whole.chunk(len(pieces), dim) if part.any()]).mul_(1 + change)
    else:
        whole *= 1 + change
    parts = (
        [whole] * len(job.shards)
        if dim is None
        else list(torch.split(whole, [p.shape[dim] for p in pieces], dim))
    )
    return job.case([{name: part} for part in parts])


def weighted_rank(weight: float) -> Callable[[Sharded, Random], Case]:
    def plant(job: Sharded, dice: Random) -> Case:
        parts = job.partials()
        # Not the first, which holds the bias.
        rank = dice.choice([r for r in range(1, len(parts)) if parts[r].any()] or [1])
        parts[rank] = parts[rank] * weight
        return job.with_total(job.total(parts))

    return plant


def no_reduction(job: Sharded, _dice: Random) -> Case:
    computed = [
        results(
            FORMS[job.layer.kind]["native"], {n: t.float() for n, t in shard.items()}, job.layer.eps
        )
        for shard in job.shards
    ]
    return job.case([{job.summed: own[job.summed]} for own in computed])


def bias_on_every_rank(job: Sharded, _dice: Random) -> Case:
    first, *others = job.partials()
    return job.with_total(
        job.total([first, *(part + job.layer.operands["bias"] for part in others)])
    )


def dropped_run(job: Sharded, dice: Random) -> Case:
    """A column-parallel output without its last terms or some others, on one rank or all."""
    x = job.layer.operands["input"].clone()
    width = x.shape[1]
    count = dice.randint(1, max(1, min(32, width // 4)))
    first = dice.choice([width - count, dice.randrange(width - count)])
    x[:, first : first + count] = 0
    short = job.computed([shard | {"input": x} for shard in job.shards])
    hit = dice.choice([range(len(short)), [dice.randrange(len(short))]])
    return job.case(
        [{"output": own["output"]} if rank in hit else {} for rank, own in enumerate(short)]
    )


def swapped_outputs(job: Sharded, _dice: Random) -> Case:
    outputs = [{"output": own["output"]} for own in job.wide]
    return job.case([outputs[1], outputs[0], *outputs[2:]])


def fused_weight_cut_by_sections(job: Sharded, _dice: Random) -> Case:
    count = len(job.shards)
    halves = job.layer.operands["weight"].chunk(2)
    return job.case(
        shards=[
            s | {"weight": torch.cat([half.chunk(count)[r] for half in halves])}
            for r, s in enumerate(job.shards)
        ]
    )


def shard_loaded_twice(job: Sharded, _dice: Random) -> Case:
    first, second, *others = job.shards
    return job.case(shards=[first, second | {"weight": first["weight"]}, *others])


def changed_input(change: Callable[[Tensor, Random], Tensor]) -> Callable[[Sharded, Random], Case]:
    def plant(job: Sharded, dice: Random) -> Case:
        x = change(job.layer.operands["input"].float().clone(), dice).to(job.layer.dtype)
        return job.case(
            shards=replace(job.layer, operands=job.layer.operands | {"input": x}).shards(
                job.sharding, len(job.shards)
            )
        )

    return plant


def one_row_scaled(x: Tensor, dice: Random) -> Tensor:
    x[dice.choice(x.any(1).nonzero().flatten().tolist())] *= dice.choice([0, 0.5, 1.1])
    return x


def bf16_operands(job: Sharded, _dice: Random) -> Case:
    rounded = [
        s | {n: s[n].bfloat16() for n in ("input", "weight", "grad_output")} for s in job.shards
    ]
    return job.case(
        [
            {n: t for n, t in own.items() if n != "grad_bias"}
            for own in job.summed_up(job.computed(rounded))
        ]
    )


def other_epsilon(job: Sharded, dice: Random) -> Case:
    variance = float(job.layer.operands["input"].float().var(-1).median())
    return job.case(job.summed_up(job.computed(job.shards, variance * dice.choice([0.05, 0.3]))))


@dataclass
class Fault:
    cause: str
    plant: Callable[[Sharded, Random], Case]
    shardings: tuple[str, ...] = ("column", "row", "tokens")
    only_fp32: bool = False
    needs_bias: bool = False


LINEAR = ("column", "row")
FAULTS = {
    "no all-reduce": Fault("missing-reduction", no_reduction),
    "a rank left out": Fault("missing-reduction", weighted_rank(0)),
    "a rank counted twice": Fault("double-count", weighted_rank(2)),
    "a mean for a sum": Fault(
        "wrong-scale", lambda job, _: job.with_total(job.total(job.partials()) / len(job.shards))
    ),
    "the bias on every rank": Fault("bias-per-rank", bias_on_every_rank, ("row",), needs_bias=True),
    "a run of terms dropped": Fault("dropped-terms", dropped_run, ("column",)),
    "outputs swapped": Fault("shard-order", swapped_outputs, ("column", "tokens")),
    "a fused weight cut wrongly": Fault("shard-order", fused_weight_cut_by_sections, ("column",)),
    "a shard loaded twice": Fault("duplicate-shard", shard_loaded_twice, LINEAR),
    "a bf16 all-reduce": Fault(
        "low-precision-reduction",
        lambda job, _: job.with_total(ring([part.bfloat16() for part in job.partials()])),
        only_fp32=True,
    ),
    "bf16 operands": Fault("low-precision-operands", bf16_operands, LINEAR, only_fp32=True),
    "another epsilon": Fault("wrong-epsilon", other_epsilon, ("tokens",)),
    "a scaled input": Fault(
        "inputs-differ", changed_input(lambda x, dice: x * dice.choice([1.015, 0.5]))
    ),
    "a shifted input": Fault(
        "inputs-differ", changed_input(lambda x, _: x + 0.02 * x.square().mean().sqrt())
    ),
    "a wrong row of the input": Fault("inputs-differ", changed_input(one_row_scaled)),
}
