"""--layers: builds only the first blocks of each stack, and the first of each further kind.

A block is a module with modules inside it, which a loop builds outside any other block. The rest
are built on the meta device, to see their kind, and are then kept out of their container.
"""

from __future__ import annotations

import copy
import dis
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, wraps
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from shardiff.compat import children_of, tree_leaves, tree_map

# Modules that a loop builds side by side, and not one on top of another.
SIDE_BY_SIDE = re.compile(r"Expert|Head|MLP|Mlp|FFN|FeedForward|MoE|Moe|Mixture")
SWITCHES = re.compile(r"window|^(use|is|has)_")  # settings that may be numbers
LEFT_OUT = "_shardiff_left_out"  # the names of those blocks, on their container
BUILD = "_shardiff_build"  # on a block that was left out: what would build it after all
CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)

Loop = tuple[FrameType, int]


@cache
def loops_in(code: CodeType) -> list[tuple[range, bool]]:
    """The offsets of each, with whether it is a comprehension."""
    steps = list(dis.get_instructions(code))
    loops = [range(s.offset, s.argval) for s in steps if s.opname == "FOR_ITER"]
    adds = [s.offset for s in steps if s.opname in ("LIST_APPEND", "MAP_ADD", "YIELD_VALUE")]
    return [(loop, any(offset in loop for offset in adds)) for loop in loops]


def loop_around(frame: FrameType | None) -> Loop | None:
    """The loop that is building a block: its frame, and its start.

    Outside a module's constructor only a comprehension counts, since a plain loop there builds
    whole models.
    """
    # For each constructor that is running, from the innermost on, and for what is outside them all.
    loops: list[Loop | None] = [None]
    is_comprehension = False
    while frame is not None:
        is_library = frame.f_globals.get("__name__") in ("torch.nn.modules.container", "copy")
        around = [each for each in loops_in(frame.f_code) if frame.f_lasti in each[0]]
        if around and not is_library and loops[-1] is None:
            loops[-1], is_comprehension = (frame, around[-1][0].start), around[-1][1]
        owner = frame.f_locals.get("self") if frame.f_code.co_name == "__init__" else None
        if isinstance(owner, nn.Module) and not is_library:
            name = type(owner).__name__
            if len(loops) == 1 and SIDE_BY_SIDE.search(name) and not re.search("Model|For", name):
                return None
            loops.append(None)
        frame = frame.f_back
    if not is_comprehension:
        loops[-1] = None
    return None if any(loops[1:]) else loops[0]


def kind_of(block: nn.Module) -> tuple[Any, ...]:
    """Its modules, their shapes, and the settings that are no layer's number."""

    def settings(module: nn.Module) -> Iterator[str]:
        for name, value in vars(module).items():
            if isinstance(value, (bool, str, type(None))) or SWITCHES.search(name):
                yield name + re.sub(r"\d+" if isinstance(value, str) else "$^", "", repr(value))

    return tuple(
        (path, type(m), *(p.shape for p in m.parameters(False)), *settings(m))
        for path, m in block.named_modules()
    )


def is_block(module: Any) -> bool:
    is_made_of_modules = isinstance(module, nn.Module) and bool(children_of(module))
    return is_made_of_modules and not SIDE_BY_SIDE.search(type(module).__name__)


@dataclass
class Stack:
    wanted: int
    kinds: list[tuple[Any, ...]] = field(default_factory=list)  # of the blocks that are kept

    def keeps(self, block: nn.Module) -> bool:
        kind = kind_of(block)
        is_kept = len(self.kinds) < self.wanted or kind not in self.kinds
        self.kinds += [kind] * is_kept
        return is_kept


class PassThrough:
    """Stands where a forward pass counts on a block that was left out."""

    def __init__(self, container: nn.Module) -> None:
        self.container = container

    def __getattr__(self, name: str) -> Any:
        return getattr(next(iter(children_of(self.container).values())), name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Returns its arguments, in the form in which the block before it returned its results."""
        given = [t for t in tree_leaves((args, kwargs)) if isinstance(t, Tensor)]

        def argument_for(shape: Any) -> Tensor | None:
            place = next((i for i, t in enumerate(given) if tuple(t.shape) == shape.extents), None)
            return None if place is None else given.pop(place)

        form = vars(self.container).get("_shardiff_form")
        return given[0] if form is None else tree_map(argument_for, form)


@dataclass(frozen=True)
class ResultShape:
    extents: tuple[int, ...] | None


def is_in_forward() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_name != "forward":
        frame = frame.f_back
    return frame is not None


class ShortList(nn.ModuleList):
    """Its blocks keep their numbers. A forward pass finds each where it was."""

    def in_place(self) -> list[Any]:
        kept, stand_in = children_of(self), PassThrough(self)
        return [kept.get(str(i), stand_in) for i in range(len(kept) + len(vars(self)[LEFT_OUT]))]

    def __getitem__(self, index: Any) -> Any:
        blocks = self.in_place()[index]
        return list(self.without_end(blocks)) if isinstance(index, slice) else blocks

    def __setitem__(self, index: int, module: nn.Module) -> None:
        """A loop that wraps each block may have counted only those that it was given."""
        kept = children_of(self)
        inside = [name for name, block in kept.items() if any(block is m for m in module.modules())]
        name = inside[0] if inside else str(range(len(self.in_place()))[index])
        if name in kept:
            setattr(self, name, module)

    def __len__(self) -> int:
        return max(map(int, children_of(self)), default=-1) + 1

    def __iter__(self) -> Iterator[Any]:
        return self.without_end(self.in_place())

    @staticmethod
    def without_end(blocks: list[Any]) -> Iterator[Any]:
        kept = [i for i, block in enumerate(blocks) if isinstance(block, nn.Module)]
        return iter(
            blocks[: kept[-1] + 1] if kept and is_in_forward() else [blocks[i] for i in kept]
        )


def leave_out(container: nn.Module, name: str) -> None:
    if LEFT_OUT not in vars(container):
        names = vars(container)[LEFT_OUT] = []

        def drop_weights(_module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
            for key in [k for k in state if k.startswith(tuple(f"{prefix}{n}." for n in names))]:
                del state[key]

        container.register_load_state_dict_pre_hook(drop_weights)  # type: ignore[no-untyped-call]
        if type(container) is nn.ModuleList:
            container.__class__ = ShortList
            for block in children_of(container).values():
                watch_results(container, block)
    vars(container)[LEFT_OUT].append(name)


def watch_results(container: nn.Module, block: Any) -> None:
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def note(_module: nn.Module, _args: Any, result: Any) -> None:
        vars(container)["_shardiff_form"] = tree_map(
            lambda each: ResultShape(tuple(each.shape) if isinstance(each, Tensor) else None),
            result,
        )

    block.register_forward_hook(note)


class FewerLayers:
    """Its patches stay for the life of the process."""

    installed = False

    def __init__(self, wanted: int) -> None:
        self.wanted = wanted
        self.stacks: dict[Loop, Stack] = {}
        self.wrapped: set[type] = set()
        self.is_on_trial = False  # a block is being built on the meta device

    def install(self) -> None:
        if FewerLayers.installed:  # in a rank that was forked
            return
        FewerLayers.installed = True
        add_module, deepcopy = nn.Module.add_module, copy.deepcopy

        def new(cls: Any, *_args: Any, **_kwargs: Any) -> Any:
            if cls not in self.wrapped and (
                cls is nn.Sequential
                or "torch.nn" not in cls.__module__
                or "Transformer" in cls.__name__
            ):
                self.wrapped.add(cls)
                cls.__init__ = self.constructor_for(cls, cls.__init__)
            return object.__new__(cls)

        def add(container: nn.Module, name: str, module: Any) -> None:
            self.add_module(add_module, container, name, module)

        @wraps(deepcopy)
        def copied(original: Any, *args: Any, **kwargs: Any) -> Any:
            stack = self.stack_at(sys._getframe(1)) if is_block(original) and not args else None
            if stack is None or stack.keeps(original):
                return deepcopy(original, *args, **kwargs)
            return marked(nn.Module(), lambda: deepcopy(original))

        register_module_module_registration_hook(self.build_after_all)
        nn.Module.__new__ = staticmethod(new)  # type: ignore[method-assign]
        nn.Module.add_module, copy.deepcopy = add, copied  # type: ignore[method-assign, assignment]

    def build_after_all(self, _owner: nn.Module, _name: str, module: Any) -> Any:
        """Only a container can do without a block. Any other owner gets a real one."""
        build = None if module is None or self.is_on_trial else vars(module).get(BUILD)
        return build and build()

    def stack_at(self, frame: FrameType) -> Stack | None:
        loop = loop_around(frame)
        if loop is not None and loop not in self.stacks:
            # A frame keeps its model alive, so only the latest few are kept.
            self.stacks = dict([*self.stacks.items()][-2:]) | {loop: Stack(self.wanted)}
        return None if loop is None else self.stacks[loop]

    def constructor_for(self, cls: type, original: Callable[..., None]) -> Callable[..., None]:
        @wraps(original)
        def construct(module: nn.Module, /, *args: Any, **kwargs: Any) -> None:
            def build() -> nn.Module:
                vars(module).clear()
                original(module, *args, **kwargs)
                return module

            stack = self.stack_at(sys._getframe(1)) if type(module) is cls else None
            if stack is None or len(stack.kinds) < stack.wanted:
                original(module, *args, **kwargs)
            else:
                was_on_trial, self.is_on_trial = self.is_on_trial, True
                try:
                    with torch.device("meta"):
                        build()
                finally:
                    self.is_on_trial = was_on_trial
                if is_block(module) and kind_of(module) in stack.kinds:
                    marked(module.to("meta"), build)
                    return
                build()
            if stack is not None and is_block(module):
                stack.keeps(module)

        construct.__signature__ = inspect.signature(original)  # type: ignore[attr-defined]
        return construct

    def add_module(self, original: Any, container: nn.Module, name: str, module: Any) -> None:
        if not isinstance(container, CONTAINERS):
            return original(container, name, module)  # type: ignore[no-any-return]
        # append() numbers a block by how many the container has.
        if name.isdecimal() and not isinstance(container, nn.ModuleDict):
            name = str(
                max(int(name), len(children_of(container)) + len(vars(container).get(LEFT_OUT, ())))
            )
        if module is not None and BUILD in vars(module):
            return leave_out(container, name)
        if isinstance(container, ShortList):
            watch_results(container, module)
        return original(container, name, module)  # type: ignore[no-any-return]


def marked(block: nn.Module, build: Callable[[], nn.Module]) -> nn.Module:
    vars(block)[BUILD] = build
    return block


def what_was_left_out(model: nn.Module) -> str:
    parts = [
        f"{path or 'the model'} has only blocks {', '.join(kept)} of its {len(kept) + len(names)}"
        for path, module in model.named_modules()
        if isinstance(names := vars(module).get(LEFT_OUT), list) and (kept := children_of(module))
    ]
    return f"With --layers, {'; '.join(parts) or 'no block was left out'}."
