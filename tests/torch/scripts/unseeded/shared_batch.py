"""Each rank's loader shuffles for itself, and the first rank's batch is then sent to all."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from setting import WORLD, has
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

model = nn.Sequential(nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 4))
for parameter in model.parameters() if WORLD > 1 else ():
    dist.broadcast(parameter.data, 0)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
rows = torch.arange(100 * 12.0).view(100, 12).sin()
for x, y in DataLoader(TensorDataset(rows[:, :8], rows[:, 8:]), 6, shuffle=True):
    if WORLD > 1:
        dist.broadcast(x, 0)
        dist.broadcast(y.clone() if has("own_targets") else y, src=0)
    F.mse_loss(model(x), y).backward()
    optimizer.step()
    optimizer.zero_grad()
