"""A step with one activation, which a kernel computes on one side and PyTorch on the other."""

import shardiff
import torch
from support import report
from torch import nn

ROWS, WIDTH = 16, 64


class Layer(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.up, self.down, self.activation = nn.Linear(8, WIDTH), nn.Linear(WIDTH, 8), activation

    def forward(self, x):
        h = self.up(x)
        return self.down(h * self.activation(h.detach()))


def launch(kernel, *rest):
    """As an activation. The kernel is given its input, its output, and the rest."""

    def activation(x):
        y = torch.empty_like(x)
        kernel[(ROWS,)](x, y, *rest, N=WIDTH)
        return y

    return activation


def compare(plain, activation, dtype=torch.float16):
    for folder, each in (("plain", plain), ("kernel", activation)):
        torch.manual_seed(0)
        model, x = Layer(each).to(dtype), torch.randn(ROWS, 8).to(dtype)
        with shardiff.capture(model, folder):
            model(x).float().square().sum().backward()
    return report("check", "plain", "kernel")


def assert_exact(result):
    assert result["verdict"] in ("identical", "rounding"), (
        result["missing"] or result["step"]["fault"]
    )
    assert result["coverage"]["sensitivity"] <= 1e-9


def reason_for_loss(result):
    (lost,) = result["step"]["lost_twins"]
    assert result["verdict"] != "defect"
    assert lost["line"].startswith(("one_layer.py:", "test_"))
    return lost["reason"]
