"""What a capture records of operators, lines and collectives."""

import json
import re
import subprocess
import sys
import weakref
from pathlib import Path

import jsonschema
import pytest
import shardiff
import torch
import torch.distributed as dist
from safetensors import safe_open
from support import ROOT, call, capture_step, on_ranks, report
from torch import nn

MANIFEST = jsonschema.Draft202012Validator(
    json.loads((ROOT / "docs" / "capture.schema.json").read_text())
)
NODE_NAME, NODE_PHASE = 1, 4


def step_of(path):
    with safe_open(path, "pt") as file:
        manifest = json.loads(file.metadata()["shardiff"])
        MANIFEST.validate(manifest)
        return manifest["step"], file.get_tensor("/nodes").tolist()


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(context, x, factor):
        context.save_for_backward(x)
        context.factor = factor
        return x**3

    @staticmethod
    def backward(context, gradient):
        slope = context.saved_tensors[0] ** 2
        slope = slope * context.factor
        return gradient * slope, None


class Model(nn.Module):
    def __init__(self, factor=3):
        super().__init__()
        torch.manual_seed(0)
        self.factor, self.first, self.last = factor, nn.Linear(6, 9), nn.Linear(9, 5)

    def forward(self, x):
        return self.last(Cube.apply(self.first(x), self.factor))


def text_of(frame):
    return Path(__file__).read_text().splitlines()[frame["line"] - 1].strip()


def test_a_hand_written_backward_is_followed_by_its_forward_call():
    x = torch.randn(7, 6)
    capture_step(Model(), "full", x)
    capture_step(Model(3.001), "faulty", x)
    source = report("check", "full", "faulty")["source"]
    assert text_of(source[0]) == "slope = slope * context.factor"
    assert "Cube.apply" in text_of(source[1])
    assert [frame["side"] for frame in source[:2]] == ["sharded"] * 2
    assert source[-1]["side"] == "unsharded"


def test_no_frame_has_a_folder_of_this_machine_or_is_pytorchs():
    capture_step(Model(), "full", torch.randn(7, 6))
    step, _ = step_of("full/rank0.safetensors")
    assert {frame["file"] for frame in step["frames"]} == {"test_graph.py", "support.py"}
    assert [each["class"] for each in step["calls"]] == ["Model", "Linear", "Linear"]


@pytest.mark.parametrize("shadow", [True, False])
def test_a_capture_of_two_updates_has_the_schema(shadow):
    model = Model()
    optimizer = torch.optim.AdamW(model.parameters())
    with shardiff.capture(model, "full", shadow=shadow):
        for _ in range(2):
            model(torch.randn(7, 6)).sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
    step, nodes = step_of("full/rank0.safetensors")
    assert len(step["updates"]) == 2
    assert {node[NODE_PHASE] for node in nodes} == ({0, 1, 2, 3} if shadow else {0, 1, 2})


def test_collectives_have_their_group_their_peer_and_their_wait():
    def main(rank):
        model, pair = Model(), dist.new_group([0, 2])
        with shardiff.capture(model, "ranks"):
            y = model(torch.randn(7, 6)).detach()
            work = dist.all_reduce(y, async_op=True)
            torch.ones(3).cos()
            work.wait()
            torch.ones(3).sin()
            if rank != 1:
                (dist.recv if rank else dist.send)(y, 2 - rank, pair)

    on_ranks(main, 3)
    (step, nodes), (other, _) = (step_of(f"ranks/rank{rank}.safetensors") for rank in (0, 2))
    (reduced, sent), (_, received) = step["collectives"], other["collectives"]
    assert (reduced["group"], reduced["peer"]) == ([0, 1, 2], None)
    assert reduced["reduction"] == "SUM"
    in_flight = [step["operators"][node[NODE_NAME]] for node in nodes[: reduced["waited"]]]
    assert "aten::cos" in in_flight
    assert "aten::sin" not in in_flight
    assert (sent["group"], sent["peer"], sent["sends"]) == ([0, 2], 2, True)
    assert (received["peer"], received["sends"], received["key"]) == (0, False, sent["key"])


def test_a_collective_that_is_waited_for_through_its_future_is_not_kept():
    def main(_rank):
        model, sent = Model(), []
        with shardiff.capture(model, "ranks"):
            for _ in range(6):
                y = model(torch.randn(7, 6)).detach().clone()
                dist.all_reduce(y, async_op=True).get_future().wait()
                sent.append(weakref.ref(y.untyped_storage()))
            assert sum(each() is not None for each in sent) <= 2

    on_ranks(main)


def test_a_tensor_that_cannot_be_widened_has_no_sums():
    model = Model()
    with shardiff.capture(model, "full"):
        model(torch.randn(7, 6)).sum().backward()
        assert torch.zeros(4, dtype=torch.uint4).shape == (4,)
    assert report("check", "full", "full")["verdict"] == "identical"


def test_an_incomplete_capture_shows_no_token_id():
    for side, scale in (("full", 1.0), ("faulty", 2.0)):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(900, 300), nn.Linear(300, 900))
        with pytest.raises(ZeroDivisionError), shardiff.capture(model, side):
            logits = model(torch.tensor([5, 6, 7]))
            (logits.square().sum() + scale * logits[:, 777].sum()).backward()
            _ = 1 / 0
    fault = report("check", "full", "faulty")["step"]["fault"]
    assert "columns" not in fault
    assert 900 not in [each["extent"] for each in fault["maps"]]


class NarrowSums(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight):
        context.x = x
        return x @ weight.T

    @staticmethod
    def backward(context, gradient):
        return None, sum(
            g.T @ x for g, x in zip(gradient.split(4), context.x.split(4), strict=True)
        )


class Reduce(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        x = x.clone()
        dist.all_reduce(x)
        return x

    @staticmethod
    def backward(_, gradient):
        return gradient


def test_a_layer_that_is_reduced_later_is_still_held_to_its_formula():
    def step(folder, rank=None):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(128, 32, False), nn.Identity(), nn.Linear(32, 8)).bfloat16()
        x = torch.randn(512, 128).bfloat16()
        if rank is not None:
            x = x.chunk(2, 1)[rank]
            model[0].weight = nn.Parameter(model[0].weight.detach().chunk(2, 1)[rank].clone())
            model[0].forward = lambda x: NarrowSums.apply(x, model[0].weight)
            model[1].forward = Reduce.apply
        capture_step(model, folder, x, shadow=False)

    step("full")
    on_ranks(lambda rank: step("ranks", rank))
    assert report("check", "full", "ranks")["verdict"] == "precision-loss"


def test_the_printed_package_works_alone_and_has_twins():
    Path("shardiff_capture.py").write_text(call("capture-script").stdout)
    script = """import sys, torch
sys.path.insert(0, "")
from shardiff_capture import capture
model = torch.nn.Linear(4, 5)
with capture(model, "full"):
    model(torch.randn(3, 4)).sum().backward()
assert "shardiff_capture.py" in sys.modules["shardiff.api"].__file__
"""
    subprocess.run([sys.executable, "-I", "-c", script], check=True)
    step, _ = step_of("full/rank0.safetensors")
    assert step["twins"]
    assert {frame["file"] for frame in step["frames"]} == {"<string>"}


def test_pytorchs_private_modules_are_named_in_one_file():
    package = ROOT / "python" / "shardiff"
    private = re.compile(r"\b(torch|dist)(?!\.ops)(\.\w+)*\._[A-Za-z]")
    users = {
        p.relative_to(package).parts[0]
        for p in package.rglob("*.py")
        if private.search(p.read_text())
    }
    assert users == {"compat.py", "frameworks"}
