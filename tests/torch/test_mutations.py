"""Changes one operator at a time in a step, forward or backward, on one of two ranks.

A plain run in fp64 tells how far each change moves a gradient, and PyTorch's anomaly mode tells its
line. SHARDIFF_MUTATIONS says how many each architecture gets, and SHARDIFF_SEED chooses them.
"""

import copy
import json
import os
import random
import re
import traceback
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import pytest
import shardiff
import torch
import torch.distributed as dist
from mutated_models import ARCHITECTURES
from ranks import Run, finish, start_ranks
from torch.utils._python_dispatch import TorchDispatchMode

COUNT = int(os.environ.get("SHARDIFF_MUTATIONS", "30"))
SEED = os.environ.get("SHARDIFF_SEED", "0")
MODEL_FILES = ("models.py", "mutated_models.py", "ranks.py")
CHANGES = {
    "scale": lambda y, size: y * (1 + size),
    "shift": lambda y, size: y + size * y.abs().mean(),
    "element": lambda y, size: (
        y * (1 + 100 * size * (torch.arange(y.numel()).view(y.shape) == y.numel() // 3))
    ),
    "exchange": lambda y, _: y.roll(1, -1),
    "rows": lambda y, _: y.flip(0),
}


def current_line():
    """Of the operator that is running, or in a backward pass of its forward operator."""
    frames = traceback.extract_stack()
    if (node := torch._C._current_autograd_node()) is not None:
        engine = max(n for n, frame in enumerate(frames) if frame.name == "_engine_run_backward")
        forward = "".join(node.metadata.get("traceback_", ()))
        lines = [(file, int(line)) for file, line in re.findall(r'"(.*)", line (\d+)', forward)]
        lines += [(frame.filename, frame.lineno) for frame in frames[engine:]]
    else:
        lines = [(frame.filename, frame.lineno) for frame in frames]
    return [[Path(file).name, line] for file, line in lines if Path(file).name in MODEL_FILES][-1]


class Mutation(TorchDispatchMode):
    """Changes the result of one use of an operator. Casts are not counted: fp64 has none.

    Above a capture, the change is made of operators that the capture sees. Beneath one it is
    unseen, as a kernel's would be, and must be made to the twin too.
    """

    def __init__(self, target=None, change=None, is_beneath=False):
        super().__init__()
        self.target, self.change, self.is_beneath = target, change, is_beneath
        self.uses, self.counts, self.awaited = [], {}, None

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        first = result[0] if isinstance(result, tuple) else result
        is_new = func.namespace == "aten" and not func.is_view and not func._schema.is_mutable
        is_float = isinstance(first, torch.Tensor) and first.is_floating_point() and first.dim() > 0
        skipped = ("_to_copy", "empty", "_unsafe_view", "clone", "zeros")
        if not is_new or not is_float or any(word in str(func) for word in skipped):
            return result
        name = func._schema.name.replace("::_", "::")  # the twin of _softmax is softmax
        if self.is_beneath and first.dtype == torch.float64:
            if name == self.awaited:
                self.awaited = None
                first.copy_(self.change(first))
            return result
        self.counts[str(func)] = self.counts.get(str(func), 0) + 1
        use = [str(func), self.counts[str(func)], torch._C._current_graph_task_id() >= 0]
        if torch.is_anomaly_enabled():
            self.uses.append((use, current_line()))
        if use == self.target:
            self.awaited = name
            first.copy_(self.change(first))
        return result


def step(run, model, mutation=None, capture=None):
    architecture, mutation = ARCHITECTURES[run.case], mutation or Mutation()
    capture = capture or nullcontext()
    outer, inner = (mutation, capture) if mutation.is_beneath else (capture, mutation)
    model.zero_grad()
    with outer, inner:
        architecture.loss(run, model).backward()
        architecture.reduce(run, model)
    # A key's bias has no true gradient, and so no relative change.
    return [p.grad for name, p in model.named_parameters() if not name.endswith("k.bias")]


def exact_step(run, wide, mutation):
    with patch.object(torch.Tensor, "float", torch.Tensor.double):  # or a norm would round
        return step(run, wide, mutation)


def mutate(run):
    model = ARCHITECTURES[run.case].build(run)
    if not run.sharded:
        step(run, model, capture=run.capture(model, compact=True))
        return
    wide, counter, cases = copy.deepcopy(model).double(), Mutation(), []
    dice = random.Random(f"{run.case} {run.dtype} {SEED}")
    with torch.autograd.set_detect_anomaly(True, check_nan=False):
        exact = exact_step(run, wide, counter)
    for number in range(COUNT // 2):
        (target, line), kind = dice.choice(counter.uses), dice.choice(list(CHANGES))
        size = 10 ** dice.uniform(-6, -2)

        def mutation(is_beneath, target=target, kind=kind, size=size):
            own = target if run.rank == 1 else None
            return Mutation(own, lambda y: CHANGES[kind](y, size), is_beneath)

        changed = exact_step(run, wide, mutation(False))
        moved = max((a - b).norm() / b.norm() for a, b in zip(changed, exact, strict=True))
        dist.all_reduce(moved, dist.ReduceOp.MAX)
        capture = shardiff.capture(model, run.folder / str(number), compact=True)
        step(run, model, mutation(number % 2 == 0), capture)
        cases.append(
            {"use": target, "line": line, "kind": kind, "size": size, "moved": float(moved)}
        )
    if run.rank == 0:
        (run.folder / "cases.json").write_text(json.dumps(cases))


@pytest.fixture(scope="module", params=ARCHITECTURES)
def cases(request, tmp_path_factory):
    found = []
    for dtype in (torch.float32, torch.bfloat16):
        folder = tmp_path_factory.mktemp(request.param)
        for side, world in (("full", 1), ("sharded", 2)):
            runs = [Run(request.param, dtype, side, rank, world, folder) for rank in range(world)]
            assert finish(start_ranks(mutate, runs))
        for number, case in enumerate(json.loads((folder / "cases.json").read_text())):
            report = shardiff.check(folder / "full", folder / str(number))
            said = [[frame["file"], frame["line"]] for frame in report["source"][:1]]
            found.append(
                case | {"verdict": report["verdict"], "said": said, "at": f"{folder}/{number}"}
            )
    return found


def test_no_change_that_moves_a_gradient_passes(cases):
    moving = [case for case in cases if not case["moved"] <= 1e-9]
    assert [case for case in moving if case["verdict"] != "defect"] == []
    assert {case["use"][2] for case in moving} == {False, True}


def test_a_change_that_moves_nothing_passes(cases):
    assert [c for c in cases if c["moved"] < 1e-13 and c["verdict"] != "rounding"] == []


def test_nine_in_ten_have_their_line_first(cases):
    found = [case for case in cases if case["verdict"] == "defect"]
    wrong = [case for case in found if case["said"] != [case["line"]]]
    print(f"{len(found) - len(wrong)} of {len(found)} lines are right", *wrong, sep="\n")
    assert len(wrong) <= len(found) / 10
