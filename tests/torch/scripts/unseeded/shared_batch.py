"""Each rank's loader shuffles for itself, and the first rank's batch is then sent to all."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from setting import WORLD, has
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader, TensorDataset

model = nn.Sequential(nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 4))
if WORLD > 1:
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    parallelize_module(model, init_device_mesh("cpu", (WORLD,)), plan)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
rows = torch.arange(100 * 12.0).view(100, 12).sin()
for x, y in DataLoader(TensorDataset(rows[:, :8], rows[:, 8:]), 6, shuffle=True):
    if WORLD > 1:
        dist.broadcast(x, 0)
        dist.broadcast(y.clone() if has("own_targets") else y, src=0)
    F.mse_loss(model(x), y).backward()
    optimizer.step()
    optimizer.zero_grad()
