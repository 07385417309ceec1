"""The whole steps that scripts/gpu-check captures. The device has no FSDP."""

import runpy
from pathlib import Path

import pytest
from shardiff.binary import find_binary
from standin import NAME

SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "scripts/capture_steps.py"))
# Flash attention takes no mask.
VARIANTS = [name for name in SCRIPT["VARIANTS"] if name not in ("fsdp2", "flash-padding")]


@pytest.mark.parametrize("name", VARIANTS)
def test_it_passes_and_finds_its_planted_fault(name):
    assert SCRIPT["main"](find_binary(), ".", NAME, name) == 0
