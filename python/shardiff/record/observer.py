"""What the recorder knows about a tensor beyond its values."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from torch import Tensor

from shardiff.compat import in_backward
from shardiff.errors import ShardiffError
from shardiff.format.schema import Kind, Sources
from shardiff.record.attention_math import Attention
from shardiff.record.graph import Graph
from shardiff.record.obstacles import Obstacle

SEVERAL_PARAMETERS = ""  # in place of a name, for a flat buffer


@dataclass
class Event:
    """Something that happened beside the operators. docs/capture-format.md has the kinds."""

    kind: str
    what: str
    module: str | None
    step: int
    backward: bool
    dtype: str = ""
    value: float = 0
    node: int = 0  # made when it first happened
    count: int = 0
    squares: float = 0  # of an earlier tensor, whose `value` is its sum
    after: int | None = None  # of a race: the node that was not waited for
    stack: int | None = None  # of a lost twin: where its kernel was called, if that is known
    reason: str = ""  # why that kernel has no twin
    rounding: float = 0  # of a table: how far its twin may be from what it stands for


@dataclass(frozen=True)
class Clipping:
    factor: float = 1  # that a gradient was multiplied by, once their norm was known
    unclipped: Sources | None = None  # its sources before
    in_python: bool = False  # the factor was a Python number, so no node shows how it came about


class KeptState(NamedTuple):
    """shadow/kept_state.py defines the roles."""

    role: str
    parameter: str  # that an average is of
    tensor: Tensor


class Observer:
    """Without the shadow run: no tensor has a twin, and each value follows from the one before."""

    has_twins = False

    def __init__(self) -> None:
        self.events: list[Event] = []
        self.dropouts: list[dict[str, Any]] = []  # that were left out
        self.gemms: list[dict[str, Any]] = []
        self.form_checks: list[dict[str, Any]] = []
        self.flips: list[dict[str, Any]] = []
        self.is_scoring = False  # the latest pass trains nothing
        self.stepping: tuple[int, str] | None = (
            None  # until the next pass: step()'s stack, and whose
        )
        self.graph = Graph()
        self.running: list[str] = []  # the modules whose forward has begun, outermost first
        self.last_module: str | None = None  # the one whose gradient was recorded last
        self.before_write: Callable[[Tensor, bool], None] = lambda _local, _is_copy: None
        self.parameter_at: Callable[[Tensor], str | None] = lambda _local: None
        self.note_broadcast: Callable[[str, int], None] = lambda _parameter, _node: None
        self.steps_with_penalty: set[int] = set()  # in which code outside the model read parameters
        self.note_attention: Callable[[Callable[[], Iterable[Attention]]], None] = lambda _: None
        self.note_softmax: Callable[[int, bool, Tensor], None] = lambda _node, _is_log, _twin: None
        self.counted_events: dict[tuple[Any, ...], Event] = {}
        self.since_last: Sources = frozenset()
        self.obstacle: Obstacle | None = None
        self.on_obstacle: Callable[[Obstacle], None] = lambda _: None

    @property
    def step(self) -> int:
        return self.graph.step

    def note_obstacle(self, obstacle: Obstacle) -> None:
        """The capture is then incomplete, even if the program catches the error."""
        self.obstacle = self.obstacle or obstacle
        self.on_obstacle(obstacle)

    def refuse(self, obstacle: Obstacle) -> NoReturn:
        self.note_obstacle(obstacle)
        raise ShardiffError(str(obstacle))

    def active(self) -> AbstractContextManager[object]:
        return nullcontext()

    def join_thread(self) -> None:
        """Says that a pass begins in this thread, which may be an engine's own."""

    def twin(self, local: Tensor) -> Tensor | None:
        """The fp64 values of a plain tensor, or None if its own are exact."""
        return None

    def sources(self, local: Tensor) -> Sources:
        return self.since_last

    def last_write(self, local: Tensor) -> int:
        """The node of the latest operator that wrote its storage, or -1."""
        return -1

    def mark(self, local: Tensor, value: int, alone: bool = True) -> None:
        """Says that the tensor is the value with that node, or if not `alone` a part of it."""
        self.since_last = frozenset([value])

    def is_unchanged(self, local: Tensor) -> bool:
        """Whether the tensor is known to have had no write since it was marked."""
        return False

    def is_cache(self, local: Tensor) -> bool:
        """Whether the tensor is one of keys and values, and too large to be summed."""
        return False

    def mark_start(self, local: Tensor, is_buffer: bool) -> None:
        """Says that the tensor is a parameter or buffer, whose first values are compared."""

    def expect_writes(self, local: Tensor) -> None:
        """Says that a raw kernel may write the tensor before any operator reads it."""

    def mark_rounded(self, local: Tensor, what: str) -> None:
        """Says that the tensor was computed with no twin."""

    def take_new_data_as_exact(self) -> None:
        """What was computed since the last backward pass, and from no result of a module."""

    def clipping_of(self, local: Tensor) -> Clipping:
        return Clipping()

    def kept_states(self) -> list[KeptState]:
        return []

    def note_race(self, writes: bool, collective: str, after: int) -> None:
        """With no collective, `after` is a use on another stream."""
        event = self.event_like("early-write" if writes else "early-read", collective)
        event.after = event.after if event.count else after
        event.count += 1

    def forget_calls(self) -> None:
        """Says that the recorded calls are gone, and that their numbers will be used again."""
        self.since_last = frozenset()
        self.dropouts.clear()
        self.gemms.clear()
        self.form_checks.clear()
        self.flips.clear()
        self.graph.forget_calls()

    def begin_step(self) -> None:
        self.graph.step += 1
        self.stepping = None

    def event(
        self, kind: str, what: str, dtype: str = "", count: int = 1, value: float = 0
    ) -> Sources:
        event = self.event_like(kind, what, dtype, value)
        event.count += count
        if not self.has_twins:
            self.since_last |= {event.node}
        return frozenset([event.node])

    def event_like(self, kind: str, what: str, dtype: str = "", value: float = 0) -> Event:
        """A module's events of one kind in one pass are counted together."""
        key = (kind, what, self.module(), self.step, in_backward(), dtype, value)
        if key not in self.counted_events:
            self.counted_events[key] = self.new_event(kind, what, dtype)
            self.counted_events[key].value = value
        return self.counted_events[key]

    def new_event(self, kind: str, what: str, dtype: str, count: int = 0) -> Event:
        node = self.graph.add(Kind.EVENT, what, ())
        event = Event(kind, what, self.module(), self.step, in_backward(), dtype, 0, node, count)
        self.events.append(event)
        return event

    def module(self) -> str | None:
        return self.running[-1] if self.running else self.last_module if in_backward() else None
