"""The reference takes the batches that the ranks' DataLoaders gave, with their augmentation."""

from __future__ import annotations

import pickle
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from shardiff.compat import LOADER_COLLATE, LoaderIterator, unobserved
from shardiff.follow.joining import stacked, with_their_rows
from shardiff.follow.trail import Items, Trail, are_equal, distinct
from shardiff.shadow.escapes import wrap_attribute
from shardiff.tensors import named_tensors

UNPICKLABLE = (pickle.PicklingError, AttributeError, TypeError)


class Batch(NamedTuple):
    collated: Any
    samples: bytes | None = None  # pickled, if a collator of the user's may have padded them


@dataclass
class KeepingSamples:
    """A collate_fn. It runs in the loader's workers."""

    collate: Callable[[Any], Any]

    def __call__(self, samples: Any) -> Batch:
        kept = None
        with suppress(*UNPICKLABLE):
            kept = pickle.dumps(samples)
        return Batch(self.collate(samples), kept)


@dataclass
class Epoch:
    stream: str
    followed: Iterator[Batch | None]


def size_of(batch: Any) -> int:
    return next((len(tensor) for _, tensor in named_tensors(batch) if tensor.dim()), 1)


class Batches:
    def __init__(self, trail: Trail) -> None:
        self.trail = trail
        self.data_sets: dict[int, tuple[int, Any]] = {}  # by id, numbered as they come
        self.epochs: Counter[int] = Counter()
        self.threads_loading: list[int] = []
        # A loader may be a few batches ahead. Each has its stream and its number.
        self.latest: deque[tuple[str, int, Any]] = deque(maxlen=4)

    def is_loading(self) -> bool:
        return threading.get_ident() in self.threads_loading

    @contextmanager
    def loading(self) -> Iterator[None]:
        """A batch is data, whatever made it. So the shadow run does not look."""
        self.threads_loading.append(threading.get_ident())
        try:
            with unobserved():
                yield
        finally:
            self.threads_loading.remove(threading.get_ident())

    def watch(self, cleanup: ExitStack) -> None:
        wrap = partial(wrap_attribute, cleanup)
        wrap(DataLoader, "__init__", self.make_loader)
        wrap(DataLoader, "__len__", self.length)
        wrap(LoaderIterator, "__init__", self.make_iterator)
        wrap(LoaderIterator, "__next__", self.next_batch)
        wrap(dist, "broadcast", self.broadcast)

    def number_of(self, loader: Any) -> int:
        """Frameworks build a loader again around its data set, or around a shard of that."""
        is_shard = type(loader.dataset).__name__ == "IterableDatasetShard"  # Accelerate's
        data_set = loader.dataset.dataset if is_shard else loader.dataset
        return self.data_sets.setdefault(id(data_set), (len(self.data_sets), data_set))[0]

    def make_loader(self, original: Any, loader: Any, /, *args: Any, **kwargs: Any) -> None:
        original(loader, *args, **kwargs)
        self.number_of(loader)

    def length(self, original: Any, loader: Any) -> int:
        own: int = original(loader)
        number = self.number_of(loader)
        if self.trail.leads:
            self.trail.leave(f"length {number}", own, 0)
        theirs = self.trail.items(f"length {number}", 0) if self.trail.follows else {}
        if not theirs:
            return own
        turns = len(self.shares(f"batches {number} 0", 0)) if self.trail.job.in_turn else 1
        length: int = next(iter(theirs.values())) * max(turns, 1)
        if length != own:
            detail = f"The reference's loader has {length} batches, as the ranks', and not {own}."
            self.trail.adjusted.setdefault("loader-length", detail)
        return length

    def make_iterator(self, original: Any, iterator: Any, loader: Any) -> None:
        with self.loading():
            original(iterator, loader)
        number, collate = self.number_of(loader), loader.collate_fn
        stream = f"batches {number} {self.epochs[number]}"
        self.epochs[number] += 1
        iterator.shardiff_epoch = Epoch(stream, self.followed(stream, loader))
        if self.trail.leads and loader.batch_sampler is not None and collate is not default_collate:
            setattr(iterator, LOADER_COLLATE, KeepingSamples(collate))

    def next_batch(self, original: Any, iterator: Any) -> Any:
        epoch: Epoch | None = getattr(iterator, "shardiff_epoch", None)
        is_outermost = epoch is not None and not self.is_loading()
        for batch in epoch.followed if epoch and is_outermost and self.trail.follows else ():
            if batch is None:
                raise StopIteration
            return batch.collated
        batch = None
        try:
            with self.loading():
                made = original(iterator)
            batch = made if isinstance(made, Batch) else Batch(made)
            return batch.collated
        finally:
            if epoch and is_outermost and self.trail.leads:
                with suppress(*UNPICKLABLE):
                    number = self.trail.next_number(epoch.stream)
                    self.trail.leave(epoch.stream, batch, number)
                    self.latest.append((epoch.stream, number, batch and batch.collated))

    def broadcast(self, original: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        """A rank whose batch is overwritten, as in a tensor-parallel group, has none of its own."""
        source = args[0] if args else kwargs.get("src")
        if source is None and kwargs.get("group_src") is not None:
            group = kwargs.get("group") or dist.group.WORLD
            source = dist.get_process_group_ranks(group)[kwargs["group_src"]]
        if self.trail.leads and source != dist.get_rank() and tensor.numel() > 1:
            with unobserved():
                for stream, number, collated in self.latest:
                    alike = [t for _, t in named_tensors(collated) if t.shape == tensor.shape]
                    if any(are_equal(each.cpu(), tensor.cpu()) for each in alike):
                        self.trail.leave(stream, None, number)
        return original(tensor, *args, **kwargs)

    def shares(self, stream: str, number: int) -> Items:
        items = self.trail.items(stream, number)
        return distinct({r: b for r, b in items.items() if b is not None}, lambda b: b.collated)

    def followed(self, stream: str, loader: Any) -> Iterator[Batch | None]:
        """None stands for the end of an epoch. It ends where the ranks were stopped."""
        trail = self.trail
        for number in count():
            shares = self.shares(stream, number)
            if not shares:
                if not trail.items(stream, number):
                    return
                yield None
                continue
            batches = list(shares.values())
            trail.shares, trail.share_size = list(shares), size_of(batches[0].collated)
            trail.adjusted["samples"] = self.description(batches)
            if trail.job.in_turn or len(batches) == 1:
                yield from batches
            else:
                trail.note_join()
                own_size = getattr(loader.batch_sampler, "batch_size", None) or trail.share_size
                if own_size < len(batches) * trail.share_size:
                    trail.facts.setdefault("enlarged", len(batches))
                yield Batch(self.join(batches, loader.collate_fn))

    def description(self, batches: list[Batch]) -> str:
        if len(batches) == 1:
            return "The reference took the batches that the ranks' loaders gave."
        how = "in turn" if self.trail.job.in_turn else "as one"
        return f"The reference took the {len(batches)} batches of the ranks' loaders {how}."

    def join(self, batches: list[Batch], collate: Callable[[Any], Any]) -> Any:
        collated = [batch.collated for batch in batches]
        with self.loading():
            if any(batch.samples is None for batch in batches):
                return stacked(collated)

            def again(some: list[Batch]) -> Any:
                return collate([s for batch in some for s in pickle.loads(batch.samples or b"")])

            whole = again(batches)
            is_repeatable = all(are_equal(again([batch]), batch.collated) for batch in batches)
            if is_repeatable and are_equal(whole, again(batches)):
                return whole
            sizes = [len(pickle.loads(batch.samples or b"")) for batch in batches]
            return with_their_rows(whole, collated, sizes)
