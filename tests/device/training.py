"""A training step, with the options that change which operators run."""

import torch


def train(model, *batch, autocast=None, clip=None, scaled=False, steps=1, **adam):
    """The CPU's side has plain AdamW. `adam` is for the device, whose default is foreach."""
    device = batch[0].device.type
    optimizer = torch.optim.AdamW(model.parameters(), **{"lr": 2**-6} | adam_for(device, adam))
    scaler = torch.amp.GradScaler(device, init_scale=256.0, enabled=scaled)
    for _ in range(steps):
        with torch.autocast(device, autocast, enabled=autocast is not None):
            loss = model(*batch)
        scaler.scale(loss).backward()
        if clip is not None:
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


def adam_for(device, options):
    kernels = ("fused", "foreach") if device == "cpu" else ()
    return {name: value for name, value in options.items() if name not in kernels}
