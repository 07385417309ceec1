"""Tells tensors that were drawn at random from loaded ones, while a script sets up."""

from __future__ import annotations

from enum import Enum, auto
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from shardiff.compat import TorchDispatchMode, is_innermost_mode, schema_of
from shardiff.shadow.twins import covers_storage
from shardiff.tensors import has_values, tensors_in

OVERWRITES = ("aten::copy_", "aten::fill_", "aten::zero_")
ONLY_POINTS = ("aten::set_", "aten::resize_")


class Origin(Enum):
    LOADED = auto()  # or of any origin that no operator shows
    CONSTANT = auto()
    DRAWN = auto()
    MIXED = auto()  # partly drawn, or from another rank


def mix(origins: set[Origin]) -> Origin:
    others = origins - {Origin.CONSTANT}
    return Origin.MIXED if len(others) > 1 else next(iter(others), Origin.CONSTANT)


class Origins(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.known: WeakKeyDictionary[Any, tuple[Origin, torch.dtype]] = WeakKeyDictionary()
        self.is_on = False

    def begin(self) -> None:
        self.is_on = True
        self.__enter__()  # type: ignore[no-untyped-call]

    def end(self) -> None:
        """Below a mode of the script's own it has to stay, and does nothing."""
        if self.is_on and is_innermost_mode(self):
            self.__exit__(None, None, None)  # type: ignore[no-untyped-call]
        self.is_on = False

    def of(self, tensor: Tensor) -> Origin:
        known = self.known.get(tensor.untyped_storage()) if has_values(tensor) else None
        return Origin.LOADED if known is None else known[0]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented  # its operators on the local parts then come here
        result = func(*args, **(kwargs or {}))
        if self.is_on and schema_of(func).name not in ONLY_POINTS:
            self.note(func, args, kwargs or {}, result)
        return result

    def note(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        def floats(value: Any) -> list[Tensor]:
            return [t for t in tensors_in(value) if t.is_floating_point() and has_values(t)]

        schema, is_random = schema_of(func), torch.Tag.nondeterministic_seeded in func.tags
        ignores_self = is_random or schema.name in OVERWRITES
        ignores_self |= schema.name.endswith("_like") or "::new_" in schema.name
        read: list[Tensor] = []
        written: list[Tensor] = []
        for position, argument in enumerate(schema.arguments):
            given = floats(args[position] if position < len(args) else kwargs.get(argument.name))
            is_written = argument.alias_info is not None and argument.alias_info.is_write
            written += given * is_written
            read += given * (not argument.is_out and not (ignores_self and argument.name == "self"))
        if "c10d" in schema.name:
            for tensor in read + floats(result):
                if self.of(tensor) is Origin.CONSTANT or not any(tensor is t for t in read):
                    self.known[tensor.untyped_storage()] = Origin.MIXED, tensor.dtype
            return
        origins = {self.of(t) for t in read if t.numel() > 1 or self.of(t) is Origin.DRAWN}
        if schema.name == "aten::copy_":  # also of a single number
            origins = set(map(self.of, read)) or {Origin.LOADED}
        origin = mix(origins | {Origin.DRAWN} if is_random else origins)
        storages = {id(t.untyped_storage()) for t in floats(args)}
        new = [t for t in floats(result) if id(t.untyped_storage()) not in storages]
        for tensor in written + new:
            own = origin if covers_storage(tensor) else mix({origin, self.of(tensor)})
            self.known[tensor.untyped_storage()] = own, tensor.dtype
