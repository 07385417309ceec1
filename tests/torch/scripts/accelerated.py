"""The usual Accelerate loop, with accumulation and clipping."""

import torch
from accelerate import Accelerator
from tiny import batch, make_net
from torch.utils.data import DataLoader, TensorDataset

accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
inputs, targets = map(torch.cat, zip(*map(batch, range(20)), strict=True))
loader = DataLoader(TensorDataset(inputs, targets), batch_size=8 // accelerator.num_processes)
model = make_net()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
for x, target in loader:
    with accelerator.accumulate(model):
        accelerator.backward((model(x) - target).square().mean())
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
accelerator.end_training()
