"""The gap between two correct runs' log-probabilities, against the same figures taken directly."""

import importlib

import pytest
import shardiff
import torch
import torch.nn.functional as F
from shardiff.shadow.tables import fitted_twin
from support import ROOT, report
from torch import nn

WIDTH, VOCABULARY = 64, 600
KINDS = ("norm", "linear", "element-wise", "residual", "output-layer")


class Norm(nn.Module):
    def forward(self, x, rounded):
        return rounded(x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt(), "norm")


class Model(nn.Module):
    """Each operator rounds its result to bf16, unless its kind is among `fine`."""

    def __init__(self, layers, sharpness, branch):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(VOCABULARY, WIDTH), Norm()
        self.ups = nn.Parameter(torch.randn(layers, WIDTH, 2 * WIDTH) / WIDTH**0.5)
        self.downs = nn.Parameter(torch.randn(layers, 2 * WIDTH, WIDTH) * branch / WIDTH**0.5)
        self.head = nn.Parameter(torch.randn(WIDTH, VOCABULARY) * sharpness / WIDTH**0.5)

    def forward(self, tokens, fine=()):
        def rounded(x, kind):
            return x if kind in fine else x.bfloat16().float()

        x = self.embedding(tokens)
        for up, down in zip(self.ups, self.downs, strict=True):
            hidden = rounded(F.silu(rounded(self.norm(x, rounded) @ up, "linear")), "element-wise")
            x = rounded(x + rounded(hidden @ down, "linear"), "residual")
        logits = self.norm(x, rounded) @ self.head
        return logits if "output-layer" in fine else logits.bfloat16()


def measured(model, tokens, *fine):
    own, theirs = (model(tokens, each).double().log_softmax(-1) for each in (KINDS, fine))
    gap = theirs - own
    return [float((theirs.exp() * each).sum(-1).mean()) for each in (gap.abs(), gap)]


@pytest.mark.parametrize(
    ("top", "sizes"),
    [("output-layer", (1, 4, 0.1)), ("residual", (12, 1, 0.2)), ("linear", (3, 0.5, 6))],
)
@torch.no_grad()
def test_computing_a_kind_in_fp32_cuts_the_gap_by_its_share(top, sizes):
    model, tokens = Model(*sizes), torch.randint(VOCABULARY, (4, 100))
    for folder, fine in (("full", KINDS), ("sharded", ())):
        with shardiff.capture(model, folder):
            model(tokens, fine)
    gap = report("check", "full", "sharded")["step"]["log_probabilities"]
    mean, divergence = measured(model, tokens)
    assert [gap["mean"], gap["kl"]] == pytest.approx([mean, divergence], rel=0.1)
    assert (gap["shares"][0]["kind"], gap["nearer"]) == (top, "unsharded")
    for each in gap["shares"]:
        cut = 1 - measured(model, tokens, each["kind"])[1] / divergence
        assert cut == pytest.approx(each["share"], abs=0.1), each


def test_the_tutorials_two_implementations_close_their_gap_as_is_said(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    trainer, sampler = map(importlib.import_module, ("trainer", "sampler"))
    tokens = torch.randint(trainer.VOCABULARY, (32, 12))

    @torch.no_grad()
    def gap_with(dtype):
        monkeypatch.setattr(trainer, "LOGITS_DTYPE", dtype)
        policy = trainer.load_policy()
        with shardiff.capture(policy, "full"):
            policy(tokens)
        with shardiff.capture(engine := sampler.Engine(policy), "sharded"):
            for at in range(12):
                engine(tokens[:, at : at + 1], at)
        return report("check", "full", "sharded")["step"]["log_probabilities"]

    before, after = gap_with(torch.bfloat16), gap_with(torch.float32)
    assert before["shares"][0]["kind"] == "output-layer"
    assert 1 - after["kl"] / before["kl"] == pytest.approx(before["shares"][0]["share"], abs=0.1)


class Router(nn.Module):
    def forward(self, scores):
        return scores.topk(1).indices


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.router = nn.Embedding(8, 16), Router()
        self.head = nn.Linear(16, 8)

    def forward(self, tokens, order):
        # In the second row, bf16 cannot tell the two scores apart.
        scores = torch.tensor([[1.0, 2.0], [1.0, 1.001], [3.0, 2.0]]).bfloat16()
        x = self.embedding(tokens) * (1 + self.router(scores[:, order].contiguous()) * 0)
        return self.head(x * 3 / 3 if order[0] else x)


@torch.no_grad()
def test_a_flipped_choice_is_named():
    model = Routed().bfloat16()
    for folder, order in (("full", [0, 1]), ("sharded", [1, 0])):
        with shardiff.capture(model, folder):
            model(torch.tensor([1, 2, 3]), order)
    (flips,) = report("check", "full", "sharded")["step"]["log_probabilities"]["flips"]
    assert (flips["module"], flips["count"], flips["first"][0]["row"]) == ("router", 1, 1)


@pytest.mark.parametrize(("positions", "amplitude"), [(32, 1), (256, 1.13), (20000, 1)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_table_of_sines_is_fitted_as_finely_as_is_said(positions, amplitude, dtype):
    angles = torch.arange(positions)[:, None] * 1e4 ** -(torch.arange(16).double() / 16)
    exact = amplitude * torch.cat([angles.cos(), angles.sin()], 1)
    twin, roundings = fitted_twin(exact.to(dtype), 0)
    assert (twin - exact).norm() <= 2 * roundings * torch.finfo(dtype).eps / 2 * exact.norm()


def test_a_fit_hides_no_fault_in_a_table():
    angles = torch.arange(3000.0)[:, None] * torch.tensor([1, 0.1, 0.01])
    assert fitted_twin(angles.bfloat16().sin(), 0) is None
    table = angles.sin().bfloat16()
    table[2500] = 0.5
    assert fitted_twin(table, 0)[0][2500].tolist() == pytest.approx([0.5] * 3, rel=0.01)
