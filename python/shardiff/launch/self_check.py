"""For `shardiff doctor`: notes this Python's versions, and captures one small step twice."""

from __future__ import annotations

import json
import platform
from importlib import metadata
from pathlib import Path


def version_of(package: str) -> str | None:
    return next((each.version for each in metadata.distributions(name=package)), None)


def main(folder: str) -> None:
    found = {"python": platform.python_version()}
    found |= {name: version for name in ("torch", "triton") if (version := version_of(name))}
    Path(folder, "versions").write_text(json.dumps(found))
    import torch

    from shardiff.api import capture

    device = "cuda" if torch.cuda.is_available() else "cpu"
    for side in ("first", "second"):
        torch.manual_seed(0)
        model = torch.nn.TransformerEncoderLayer(16, 2, 32, 0.0, device=device)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with capture(model, Path(folder, side)):
            for _ in range(2):
                optimizer.zero_grad()
                model(torch.randn(5, 3, 16, device=device)).pow(3).sum().backward()
                optimizer.step()
