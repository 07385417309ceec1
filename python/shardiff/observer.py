"""What the recorder knows about a tensor beyond its values."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NoReturn

from torch import Tensor

from shardiff.attention_math import Attention
from shardiff.errors import ShardiffError
from shardiff.obstacles import Obstacle
from shardiff.tensors import in_backward

# The nearest recorded values that a tensor came from, by their numbers, and the events on the way,
# as ~number.
Sources = frozenset[int]


@dataclass
class Event:
    """Something that happened between two recorded values. docs/capture-format.md has the kinds."""

    kind: str
    what: str
    module: str | None
    step: int
    backward: bool
    dtype: str = ""
    value: float = 0
    count: int = 0


class Observer:
    """Without the shadow run: no tensor has a twin, and each value follows from the one before."""

    has_twins = False

    def __init__(self) -> None:
        self.events: list[Event] = []
        self.groups: set[tuple[int, ...]] = set()  # of ranks that were seen to communicate
        self.step = 0
        self.running: list[str] = []  # the modules whose forward has begun, outermost first
        self.last_module: str | None = None  # the one whose gradient was recorded last
        self.before_write: Callable[[int], None] = lambda _storage: None
        self.note_attention: Callable[[Callable[[], Iterable[Attention]]], None] = lambda _: None
        self.event_numbers: dict[tuple[Any, ...], int] = {}
        self.since_last: Sources = frozenset()
        self.obstacle: Obstacle | None = None
        self.on_obstacle: Callable[[Obstacle], None] = lambda _: None

    def note_obstacle(self, obstacle: Obstacle) -> None:
        """The capture is then incomplete, even if the program catches the error."""
        self.obstacle = self.obstacle or obstacle
        self.on_obstacle(obstacle)

    def refuse(self, obstacle: Obstacle) -> NoReturn:
        self.note_obstacle(obstacle)
        raise ShardiffError(str(obstacle))

    def active(self) -> AbstractContextManager[object]:
        return nullcontext()

    def twin(self, local: Tensor) -> Tensor | None:
        """The fp64 values of a plain tensor, or None if its own are exact."""
        return None

    def sources(self, local: Tensor) -> Sources:
        return self.since_last

    def mark(self, local: Tensor, value: int, alone: bool = True) -> None:
        """Says that the tensor is the recorded value of that number, or if not `alone` a part."""
        self.since_last = frozenset([value])

    def is_unchanged(self, local: Tensor) -> bool:
        """Whether the tensor is known to have had no write since it was marked."""
        return False

    def mark_start(self, local: Tensor) -> None:
        """Says that the tensor is a parameter or buffer, whose first values are compared."""

    def expect_writes(self, local: Tensor) -> None:
        """Says that a raw kernel may write the tensor before any operator reads it."""

    def mark_rounded(self, local: Tensor, what: str) -> None:
        """Says that the tensor was computed with no twin."""

    def clip_factor(self, local: Tensor) -> float:
        """What a gradient was multiplied by after a norm of the gradients had been taken."""
        return 1

    def forget_values(self) -> None:
        """Says that the recorded values are gone, and that their numbers will be used again."""
        self.since_last = frozenset()

    def begin_step(self) -> None:
        self.step += 1

    def event(
        self, kind: str, what: str, dtype: str = "", count: int = 1, value: float = 0
    ) -> Sources:
        backward = in_backward()
        module = self.running[-1] if self.running else self.last_module if backward else None
        key = (kind, what, module, self.step, backward, dtype, value)
        if key not in self.event_numbers:
            self.event_numbers[key] = len(self.events)
            self.events.append(Event(*key))
        number = self.event_numbers[key]
        self.events[number].count += count
        if not self.has_twins:
            self.since_last |= {~number}
        return frozenset([~number])
