"""Whether the other ranks of a collective are inside a capture too.

A twin collective that one rank leaves out would hang the rest, or mix up their messages. So the
ranks agree on each one first, through the process group's store, which needs no collective. The
first to propose decides, and everybody follows.
"""

from __future__ import annotations

from collections import Counter

import torch.distributed as dist

from shardiff.compat import Store
from shardiff.errors import warn
from shardiff.rendezvous.store import has_process_group, shared_store
from shardiff.rendezvous.waiting import wait_until

PATIENCE_SECONDS = 20.0
ADVICE = "The capture must begin and end at the same point on every rank."
TWINS, PLAIN = b"twins", b"plain"

Channel = tuple[str, tuple[int, ...]]  # a process group's name, and the ranks that take part
# How many captures have used each channel, and those on which a rank never came.
USES: Counter[Channel] = Counter()
ABANDONED: set[Channel] = set()


def note_delay() -> None:
    """This rank is at work, as on an evaluation of its own, and will enter its capture later."""
    if has_process_group():
        shared_store("presence").add("delays", 1)


class Presence:
    def __init__(self) -> None:
        self.store: Store | None = None
        self.counts: Counter[Channel] = Counter()
        self.left: set[Channel] = set()

    def enter(self) -> None:
        if self.store is None and has_process_group():
            self.rank = dist.get_rank()
            self.store = shared_store("presence")
            self.store.set(f"inside/{self.rank}", "1")

    def key(self, channel: Channel) -> str:
        name, ranks = channel
        return f"{name}/{ranks[0]}-{ranks[-1]}/{USES[channel]}/{self.counts[channel]}"

    def propose(self, channel: Channel, proposal: bytes) -> bytes:
        assert self.store is not None
        return self.store.compare_set(self.key(channel), "", proposal.decode())

    def outsiders(self, channel: Channel) -> list[int]:
        """Waits until all have entered, or another rank has decided."""
        store, key = self.store, self.key(channel)
        assert store is not None

        def absent() -> list[int]:
            return [rank for rank in channel[1] if store.add(f"inside/{rank}", 0) == 0]

        while True:
            delays = store.add("delays", 0)
            has_ended = wait_until(lambda: not absent() or store.check([key]), PATIENCE_SECONDS)
            if has_ended or store.add("delays", 0) == delays:
                return absent()

    def all_inside(self, channel: Channel) -> bool:
        """Call once for each collective."""
        self.enter()
        if channel in ABANDONED or channel in self.left:
            return False
        is_first = channel not in self.counts
        USES[channel] += is_first
        absent = self.outsiders(channel) if is_first else []
        if self.propose(channel, PLAIN if absent else TWINS) == TWINS:
            self.counts[channel] += 1
            return True
        # A rank that never came has not counted this use, so its keys will not be ours again.
        (ABANDONED if is_first else self.left).add(channel)
        who = f"rank {', '.join(map(str, absent))}" if absent else "another rank"
        warn(
            f"rank {self.rank} is communicating with {who}, which is outside the capture. It goes "
            f"on without twins there. {ADVICE}"
        )
        return False

    def leave(self) -> None:
        if self.store is None or not dist.is_initialized():
            return
        self.store.set(f"inside/{self.rank}", "0")
        if any([self.propose(channel, PLAIN) == TWINS for channel in self.counts]):
            warn(
                f"rank {self.rank} has left the capture, while another rank waits for it inside. "
                f"{ADVICE}"
            )
