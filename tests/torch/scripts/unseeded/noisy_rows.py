"""No loader. The ranks divide the micro-batches, and draw rows with NumPy and noise with torch."""

import numpy as np
import torch
import torch.nn.functional as F
from setting import CASE, RANK, WORLD, has, replicated
from torch import nn

ROWS = torch.arange(100 * 8.0).view(100, 8).sin()
norm = nn.BatchNorm1d(12) if CASE == "batch_norm" else nn.Identity()
model = replicated(nn.Sequential(nn.Linear(8, 12), norm, nn.Tanh(), nn.Linear(12, 8)))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
if RANK == 0:
    with torch.no_grad():
        for _ in range(30):
            getattr(model, "module", model).eval()(torch.randn(5, 8))
    model.train()
if has("same_noise"):
    torch.manual_seed(0)
passes = 4 // WORLD if CASE == "divided" else 1
for step in range(20):
    for _ in range(passes):
        rows = np.random.randint(100, size=4)
        clean = ROWS[step + 20 * RANK :][:4] if CASE == "in_order" else ROWS[rows]
        noise = torch.randn_like(clean) * (CASE != "in_order")
        loss = F.mse_loss(model(clean + noise), clean) / passes / (1 + has("divided_twice"))
        (loss * len(clean) / 4 if CASE == "by_the_flags_size" else loss).backward()
    optimizer.step()
    optimizer.zero_grad()
