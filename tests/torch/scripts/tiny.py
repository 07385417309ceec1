"""The model and data of the scripts in this folder, which `record` must capture unedited."""

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Linear(12, 24), nn.GELU())
        self.second = nn.Sequential(nn.LayerNorm(24), nn.Linear(24, 5))

    def forward(self, x):
        return self.second(self.first(x))


def make_net(seed=0):
    torch.manual_seed(seed)
    return Net()


def batch(step):
    generator = torch.Generator().manual_seed(100 + step)
    return torch.randn(8, 12, generator=generator), torch.randn(8, 5, generator=generator)
