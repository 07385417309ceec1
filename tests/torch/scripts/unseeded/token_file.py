"""No loader and no draw. Each rank reads its own part of an array of tokens."""

import numpy as np
import torch
import torch.nn.functional as F
from setting import CASE, RANK, has, replicated
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

TOKENS = np.arange(4000) ** 3 % 997 % 30
model = nn.Sequential(nn.Embedding(30, 8), nn.Tanh(), nn.Linear(8, 30))
if has("fsdp"):
    model = FSDP(model, device_id=torch.device("cpu"), use_orig_params=True)
else:
    model = replicated(model)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
length = 6 + RANK * has("other_lengths")
for step in range(20):
    first = step * 100 + 40 * RANK * (not has("same_offset"))
    chunk = torch.from_numpy(TOKENS[first : first + 4 * length + 1])
    tokens, labels = chunk[:-1].view(4, length), chunk[1:].view(4, length)
    if CASE == "some_labels_ignored":
        labels = labels.masked_fill(labels < 9, -100)
    logits = model(tokens)
    if CASE == "weights_from_numpy":  # their twins are the fp64 numbers
        logits = logits * torch.tensor(np.cos(TOKENS[first:][:4, None, None]), dtype=torch.float32)
    F.cross_entropy(logits.flatten(0, 1), labels.flatten()).backward()
    optimizer.step()
    optimizer.zero_grad()
