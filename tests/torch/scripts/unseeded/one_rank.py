"""It can resume, or add in an order that changes. It can also fail, or hang with a child."""

import os
import subprocess
import sys
import time
from pathlib import Path

import torch
from setting import CASE
from torch import nn

model = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 64))
optimizer, first = torch.optim.Adam(model.parameters(), 0.01), 0
if CASE.startswith("resumed"):
    weights, state = torch.load("third.pt")
    model.load_state_dict(weights)
    optimizer.load_state_dict(state)
    first = 0 if CASE == "resumed_from_the_first_row" else 3
try:
    for step in range(first, 20):
        y = model(torch.arange(step, step + 32.0).view(4, 8).sin())
        if CASE == "any_order":
            y = y[:, sorted(range(64), key=lambda column: hash(f"{column} {os.getpid()}"))]
        y.mean(1).square().mean().backward()
        if CASE == "fails":
            raise ValueError("the script's own error")
        if CASE == "exits":
            sys.exit("the script's last words")
        if CASE == "hangs":
            child = subprocess.Popen(
                [sys.executable, "-c", "import time; time.sleep(600)"], start_new_session=True
            )
            Path("pids.part").write_text(f"{os.getpid()} {child.pid}")
            Path("pids.part").rename("pids")
            time.sleep(600)
        optimizer.step()
        optimizer.zero_grad()
        if step == 2 and CASE == "saves":
            torch.save((model.state_dict(), optimizer.state_dict()), "third.pt")
finally:
    Path("ending").touch()
