"""Changes one operator at a time in a Llama's step, on one of two tensor-parallel ranks.

SHARDIFF_MUTATIONS says how many. A plain run in fp64 tells how far each moves an end result.
"""

import copy
import json
import os
import random
import tempfile
import unittest
from contextlib import nullcontext
from pathlib import Path

import models
import shardiff
import torch
import torch.distributed as dist
import torch.nn.functional as F
from ranks import Run, finish, start_ranks
from torch.utils._python_dispatch import TorchDispatchMode

COUNT = int(os.environ.get("SHARDIFF_MUTATIONS", "40"))
CHANGES = {
    "scale": lambda y, size: y * (1 + size),
    "shift": lambda y, size: y + size * y.abs().mean(),
    "element": lambda y, size: (
        y * (1 + 100 * size * (torch.arange(y.numel()).view(y.shape) == y.numel() // 3))
    ),
    "exchange": lambda y, _: y.roll(1, -1),
    "rows": lambda y, _: y.flip(0),
}


class Mutation(TorchDispatchMode):
    """Changes the result of one use of an operator. Casts are not counted: fp64 has none."""

    def __init__(self, target=None, change=None):
        super().__init__()
        self.target, self.change, self.uses, self.counts = target, change, [], {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        first = result[0] if isinstance(result, tuple) else result
        is_new = func.namespace == "aten" and not func.is_view and not func._schema.is_mutable
        is_float = isinstance(first, torch.Tensor) and first.is_floating_point() and first.dim() > 0
        if (
            not is_new
            or not is_float
            or any(word in str(func) for word in ("_to_copy", "empty", "_unsafe_view", "clone"))
        ):
            return result
        self.counts[str(func)] = self.counts.get(str(func), 0) + 1
        self.uses.append(
            (str(func), self.counts[str(func)], torch._C._current_graph_task_id() >= 0)
        )
        if self.uses[-1] == self.target:
            first.copy_(self.change(first))
        return result


def step(model, mutation, capture=None):
    tokens = torch.randint(models.VOCABULARY, (2, 13), generator=torch.Generator().manual_seed(1))
    model.zero_grad()
    with capture or nullcontext(), mutation:
        F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten()).backward()
    # A key's bias has no true gradient, and so no relative change.
    return [p.grad for name, p in model.named_parameters() if not name.endswith("k.bias")]


def mutate(run):
    model = models.Llama(bias=True).to(run.dtype)
    if not run.sharded:
        step(model, nullcontext(), run.capture(model, compact=True))
        return
    models.shard_as_megatron(model)
    wide, counter, dice, cases = (
        copy.deepcopy(model).double(),
        Mutation(),
        random.Random(run.case),
        [],
    )
    exact = step(wide, counter)
    for number in range(COUNT // 2):
        target, kind, size = (
            dice.choice(counter.uses),
            dice.choice(list(CHANGES)),
            10 ** dice.uniform(-6, -2),
        )

        def mutation(target=target, kind=kind, size=size):
            return Mutation(target if run.rank == 1 else None, lambda y: CHANGES[kind](y, size))

        moved = torch.stack(
            [(a - b).norm() / b.norm() for a, b in zip(step(wide, mutation()), exact, strict=True)]
        ).max()
        dist.all_reduce(moved, dist.ReduceOp.MAX)
        step(model, mutation(), shardiff.capture(model, run.folder / str(number), compact=True))
        cases.append({"target": target, "kind": kind, "size": size, "moved": float(moved)})
    if run.rank == 0:
        (run.folder / "cases.json").write_text(json.dumps(cases))


class OneOperator(unittest.TestCase):
    def test_no_change_that_moves_a_gradient_passes(self):
        caught = {False: 0, True: 0}
        for dtype in (torch.float32, torch.bfloat16):
            with tempfile.TemporaryDirectory() as name:
                folder = Path(name)
                for side, world in (("full", 1), ("sharded", 2)):
                    runs = [
                        Run(str(dtype), dtype, side, rank, world, folder) for rank in range(world)
                    ]
                    self.assertTrue(finish(start_ranks(mutate, runs)))
                for number, case in enumerate(json.loads((folder / "cases.json").read_text())):
                    verdict = shardiff.check(folder / "full", folder / str(number))["verdict"]
                    if not case["moved"] <= 1e-9:
                        self.assertEqual(verdict, "defect", case)
                        caught[case["target"][2]] += 1
                    elif case["moved"] < 1e-13:
                        self.assertEqual(verdict, "rounding", case)
        print(f"found {caught[False]} changes in the forward pass, and {caught[True]} backward")
        self.assertGreater(min(caught.values()), COUNT // 8)


if __name__ == "__main__":
    unittest.main()
