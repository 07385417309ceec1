"""What `record` says that it captured."""

from __future__ import annotations

from typing import TypedDict

from torch import nn

from shardiff.record.recorder import Capture


class Saved(TypedDict):
    """What one rank has saved. The ranks exchange it as JSON."""

    model: str
    modules: list[str]
    work: str
    size: int
    failure: str  # why there is no whole capture, if so


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def model_name(model: nn.Module) -> str:
    parts = model if type(model) is nn.ModuleList else [model]
    return " and ".join(type(part).__name__ for part in parts)


def work_of(capture: Capture, wanted_steps: int) -> str:
    steps = capture.updated_steps()
    if steps:
        early = f" (the script ended before step {wanted_steps})" if steps < wanted_steps else ""
        return counted(steps, "optimizer step") + early
    if capture.ends.gradients.arrived:
        return "forward and backward, with no optimizer step"
    return "forward only"


def saved_by(capture: Capture, wanted_steps: int) -> Saved:
    """Ask before saving, which clears the last step's state. The caller then sets the size."""
    return Saved(
        model=model_name(capture.names.modules[0][1]),
        modules=sorted({call["module"] for call in capture.calls.calls}),
        work=work_of(capture, wanted_steps),
        size=0,
        failure="",
    )


def summary_of(saved: list[Saved], world: int, folder: str) -> list[str]:
    """`saved` has every rank's, or else rank 0's alone."""
    if any(each["failure"] for each in saved):
        return []  # the ranks that failed have said why
    names = {name for each in saved for name in each["modules"]}
    modules = f"{counted(len(names), 'module')}, " if names else ""
    megabytes = sum(each["size"] for each in saved) / 1e6
    size = f"{megabytes:,.0f}" if megabytes >= 10 else f"{megabytes:.2g}"
    ranks = counted(world, "rank")
    if len(saved) < world:
        ranks = f"rank 0. Not all {ranks} have saved yet"
    return [
        f"captured {saved[0]['model']}: {modules}{saved[0]['work']}.",
        f"{folder} has {size} MB from {ranks}.",
    ]
