"""The shadow run, as the recorder sees it."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from shardiff.compat import (
    is_mode_enabled,
    is_mode_on,
    mode_until_any_thread_leaves,
    push_mode,
    tree_map,
    unobserved,
)
from shardiff.format.schema import Sources
from shardiff.frameworks.dtensor import local_part
from shardiff.record.observer import Clipping, KeptState, Observer
from shardiff.shadow.choices import has_rounded_integers
from shardiff.shadow.cpu_adam import watch_cpu_adam
from shardiff.shadow.earlier_tensors import watch_earlier_tensors
from shardiff.shadow.escapes import patch_escapes
from shardiff.shadow.function_forms import watch_functions
from shardiff.shadow.mode import TwinMode
from shardiff.shadow.operands import LARGEST_SUMMED_STORAGE, Operands
from shardiff.shadow.process_groups import watch_starts, watch_waits
from shardiff.shadow.references import attention, cudnn_rnn, lstm, packed_attention, products, vllm
from shardiff.shadow.streams import watch_streams
from shardiff.shadow.triton.launches import watch_triton
from shardiff.shadow.twins import NOTHING, byte_range, covers_storage, is_small_part
from shardiff.tensors import dtype_name, has_values, is_float

# Importing them registers their forms.
BUILT_IN_FORMS = (attention, cudnn_rnn, lstm, packed_attention, products, vllm)
ACTIVE: list[TwinMode] = []
NEW_TENSOR = torch.tensor


def end_in_child() -> None:
    """A DataLoader's workers are forked with the mode on, and have no part in the capture."""
    for mode in ACTIVE:
        mode.is_over = True


os.register_at_fork(after_in_child=end_in_child)


class ShadowRun(Observer):
    has_twins = True

    def __init__(self) -> None:
        super().__init__()
        self.operands = Operands(self)
        self.twins = self.operands.twins
        self.mode = TwinMode(self.operands)

    @contextmanager
    def active(self) -> Iterator[None]:
        if self.mode in ACTIVE:  # a recorded script's run begins before its capture
            yield
            return
        if any(not mode.is_over for mode in ACTIVE):
            raise RuntimeError(
                "captures with a shadow run cannot be nested: use one after the other"
            )
        with ExitStack() as cleanup:
            ACTIVE.append(self.mode)
            cleanup.callback(self.end)
            self.mode.collectives.presence.enter()
            patch_escapes(self.mode, self, cleanup)
            watch_starts(self.mode, cleanup)
            watch_waits(self.mode, cleanup)
            watch_streams(self.operands.streams, self.operands.races.note_device_wait, cleanup)
            watch_earlier_tensors(self.twins, cleanup)
            watch_cpu_adam(self.mode.repeater, cleanup)
            watch_triton(self.mode, cleanup)
            watch_functions(self.mode, cleanup)
            cleanup.enter_context(mode_until_any_thread_leaves(self.mode))
            yield
            with unobserved():
                for work in self.mode.collectives.works:
                    work.wait()

    def join_thread(self) -> None:
        if not is_mode_on(self.mode) and is_mode_enabled() and not torch.is_grad_enabled():
            push_mode(self.mode)  # it stays there, and does nothing once the run is over

    def end(self) -> None:
        ACTIVE.remove(self.mode)
        self.mode.is_over = True
        self.twins.memories.clear()
        self.twins.baselines.clear()
        self.mode.collectives.in_flight.collectives.clear()
        self.mode.collectives.messages.latest = None
        self.mode.collectives.presence.leave()

    def twin(self, local: Tensor) -> Tensor | None:
        self.operands.read(local)
        return self.twins.view(local, self.operands.memory_of(local)) if is_float(local) else None

    def sources(self, local: Tensor) -> Sources:
        return self.operands.memory_of(local).sources_of(local)

    def last_write(self, local: Tensor) -> int:
        memory = self.twins.find(local)
        return -1 if memory is None else memory.last_write

    def mark(self, local: Tensor, value: int, alone: bool = True) -> None:
        memory = self.operands.memory_of(local)
        kept = NOTHING if alone and covers_storage(local) else memory.sources
        memory.sources, memory.is_marked = kept | {value}, alone
        memory.may_be_table &= len(self.running) > 1  # the model's own input is data
        # Such as a rank's share of a batch that was drawn whole.
        is_slice = kept and local.is_contiguous()
        memory.marked_slice = (*byte_range(local), kept) if is_slice else None

    def is_unchanged(self, local: Tensor) -> bool:
        return self.operands.memory_of(local).is_marked

    def is_cache(self, local: Tensor) -> bool:
        memory = self.twins.find(local)
        if memory is None:
            return local.nbytes > LARGEST_SUMMED_STORAGE and not torch.is_grad_enabled()
        return memory.pages is not None and not is_small_part(local)

    def mark_start(self, local: Tensor, is_buffer: bool) -> None:
        if self.twins.find(local) is None:
            self.twins.add_earlier(local).may_be_table = is_buffer and is_float(local)
        self.operands.read(local)

    def expect_writes(self, local: Tensor) -> None:
        self.twins.take_baseline(local)

    def mark_rounded(self, local: Tensor, what: str) -> None:
        self.operands.memory_of(local).sources |= self.operands.lose(what, local.dtype)

    def take_new_data_as_exact(self) -> None:
        last = max(self.graph.gradients | self.graph.results, default=0)
        for memory in list(self.twins.memories.values()):
            if memory.sources and min(memory.sources) > last:
                memory.twin = None

    def clipping_of(self, local: Tensor) -> Clipping:
        return self.mode.repeater.clipping.clipping_of(local)

    def kept_states(self) -> list[KeptState]:
        return self.mode.repeater.kept_state.states()

    def forget_calls(self) -> None:
        super().forget_calls()
        for memory in list(self.twins.memories.values()):
            memory.is_marked = False

    def begin_step(self) -> None:
        """What the last step left is compared as its end results, so its history can go."""
        super().begin_step()
        self.mode.repeater.kept_state.begin_step()
        for memory in list(self.twins.memories.values()):
            memory.sources, memory.marked_slice = NOTHING, None

    def is_followed(self, tensor: Any) -> bool:
        is_plain = isinstance(tensor, Tensor) and has_values(tensor) and is_float(tensor)
        is_on = not self.mode.is_over and is_mode_enabled() and not self.operands.inside.form
        return is_plain and is_on

    def make_literal(self, make: Callable[[], Tensor], data: Any) -> Tensor:
        """torch.tensor(0.1) has been rounded before any operator sees it."""
        if not isinstance(data, (int, float, list, tuple)):
            return make()
        self.operands.expects_literal = True
        try:
            tensor = make()
        finally:
            self.operands.expects_literal = False
        if self.is_followed(tensor):
            self.note_literal(tensor, data)
        return tensor

    def note_literal(self, tensor: Tensor, data: Any) -> None:
        twins = tree_map(self.python_values, data)
        with unobserved():
            exact = tree_map(lambda x: x.item() if isinstance(x, Tensor) else x, twins)
            dtype = torch.complex128 if tensor.is_complex() else torch.float64
            wide = NEW_TENSOR(exact, dtype=dtype, device=tensor.device)
            memory = self.twins.add(tensor)
            self.twins.adopt(tensor.detach(), memory, wide, is_fresh=True)
            self.twins.note_written(tensor, memory)

    def note_pointer(self, tensor: Tensor) -> None:
        """Code that takes a tensor's data_ptr() or NumPy view may write through it unseen."""
        if self.is_followed(tensor) and (memory := self.twins.find(tensor)) is not None:
            memory.raw_writer = self.graph.here()[0]
        if self.operands.footprints and is_mode_on(self.mode):
            self.mode.custom.note_effects()

    def note_export(self, tensor: Tensor) -> None:
        self.note_pointer(tensor)
        is_followed = self.is_followed(tensor)
        with unobserved():
            self.operands.note_use(tensor, writes=False)
            if is_followed and self.twin(tensor.detach()) is not None:
                self.event("exported", "NumPy or pickle")

    def note_resize(self, storage: torch.UntypedStorage) -> None:
        """FSDP frees a gathered weight so, and fills the same storage again later."""
        self.twins.baselines.pop(storage, None)
        memory = self.twins.memories.pop(storage, None)
        with unobserved():
            for transfer in memory.transfers if memory else ():
                transfer.wait()
                transfer.has_ended = True

    def python_values(self, tensor: Tensor) -> Tensor:
        """What Python is told that a tensor holds: its twin, unless it has overflowed."""
        if not self.is_followed(tensor):
            return tensor
        with unobserved():
            self.operands.note_use(tensor, writes=False)
            self.operands.streams.note_wait()
            twin = self.twin(local_part(tensor).detach())
            if twin is None or not tensor.double().isfinite().all():
                return tensor
            if has_rounded_integers(tensor, twin):
                self.event("rounded-integer", "tolist", dtype_name(tensor.dtype))
            return twin.clone()
