"""The records of a capture. docs/capture.schema.json defines them for any other writer."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple, TypedDict

FORMAT = 3
NO_CALL = -1

# Nodes of the graph, by their numbers: those that last wrote a tensor, or that fed another node.
Sources = frozenset[int]


class Kind(IntEnum):
    OPERATOR = 0  # one result of it
    COLLECTIVE = 1
    VALUE = 2  # a module's input or output, or its gradient
    EVENT = 3


class Phase(IntEnum):
    FORWARD = 0  # also the loss, and a recomputation
    BACKWARD = 1
    AFTER_BACKWARD = 2  # until the optimizer steps, or the next forward pass begins
    UPDATE = 3


class Node(NamedTuple):
    """A row of /nodes."""

    kind: Kind
    name: int  # in the list of operators
    stack: int
    call: int
    phase: Phase
    step: int
    inputs: int  # how many. Their numbers are in /edges


class Frame(TypedDict):
    file: str
    line: int
    function: str


class Placement(TypedDict):
    """Where a rank's part of a tensor lies in the whole."""

    whole: list[int]
    offset: list[int]


class CollectiveEntry(TypedDict):
    node: int
    key: str  # equal on the ranks that take part in this call, and in no other
    group: list[int]  # global ranks
    peer: int | None  # of a send or a receive
    sends: bool
    reduction: str | None  # such as SUM
    waited: int | None  # how many nodes there were when the program waited for it
