"""Triton reads TRITON_INTERPRET as it is imported, so each test file needs a process of its own."""

import sys
from pathlib import Path

import pytest

sys.path += [str(Path(sys.prefix, "kernels")), str(Path(__file__).parents[1] / "python")]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    import torch

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    torch.set_num_threads(1)
    torch.manual_seed(0)
