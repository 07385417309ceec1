"""What `record` says that it captured."""

from __future__ import annotations

from torch import nn

from shardiff.recorder import Capture
from shardiff.script.roll_call import RollCall


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def model_name(model: nn.Module) -> str:
    parts = model if type(model) is nn.ModuleList else [model]
    return " and ".join(type(part).__name__ for part in parts)


def summary_of(capture: Capture, wanted_steps: int) -> str:
    calls, steps = capture.calls.calls, capture.updated_steps()
    modules = counted(len({call["module"] for call in calls}), "module")
    if steps:
        work = counted(steps, "optimizer step")
        work += f" (the script ended before step {wanted_steps})" if steps < wanted_steps else ""
    elif capture.ends.arrived:
        work = "forward and backward, with no optimizer step"
    else:
        work = "forward only"
    return f"captured {model_name(capture.names.modules[0][1])}: {modules}, {work}."


def size_of(folder: str, roll_call: RollCall) -> str:
    total_bytes, ranks = roll_call.total_bytes, counted(roll_call.world, "rank")
    if total_bytes is None:
        total_bytes, ranks = roll_call.own_bytes, f"rank 0. Not all {ranks} have saved yet"
    megabytes = total_bytes / 1e6
    size = f"{megabytes:,.0f}" if megabytes >= 10 else f"{megabytes:.2g}"
    return f"{folder} has {size} MB from {ranks}."
