"""The lines of the user's code that an operator is run for."""

from __future__ import annotations

import sys
import sysconfig
import threading
from bisect import bisect_left
from collections import defaultdict
from enum import Enum, auto
from pathlib import PurePath
from types import CodeType, FrameType

import torch

from shardiff.compat import (
    ENGINE_FUNCTION,
    autograd_number,
    next_autograd_number,
    running_autograd_node,
)
from shardiff.format.schema import NO_CALL, Frame

MOST_FRAMES = 8
NOT_THE_USERS = {"torch", "triton", "shardiff", "pytest", "_pytest", "pluggy"}
STANDARD_LIBRARY = (sysconfig.get_path("stdlib"), "<frozen")

Stack = tuple[int, ...]  # numbers of frames, the innermost first
Site = tuple[Stack, int]  # with the module call


class Code(Enum):
    USERS = auto()
    HIDDEN = auto()
    ENGINE = auto()
    APPLY = auto()  # of an autograd.Function
    OVERRIDE = auto()  # a mode or a tensor subclass, which is a part of the operator that it serves


def kind_of(frame: FrameType) -> Code:
    code, package = frame.f_code, str(frame.f_globals.get("__name__")).partition(".")[0]
    if package == "__main__":  # which has its package only if it was run with -m
        package = str(frame.f_globals.get("__package__")).partition(".")[0]
    if package in NOT_THE_USERS:
        if code.co_name == "apply" and frame.f_globals["__name__"] == "torch.autograd.function":
            return Code.APPLY
        return Code.ENGINE if code.co_name == ENGINE_FUNCTION else Code.HIDDEN
    if package in sys.stdlib_module_names and code.co_filename.startswith(STANDARD_LIBRARY):
        return Code.HIDDEN
    is_override = code.co_name in ("__torch_dispatch__", "__torch_function__")
    return Code.OVERRIDE if is_override else Code.USERS


def relative_path(frame: FrameType) -> str:
    """The file, below the folders that its module's name has. So no report holds a home folder."""
    *folders, file = PurePath(frame.f_code.co_filename).parts or ("",)
    packages = str(frame.f_globals.get("__name__")).split(".")
    packages = packages if file == "__init__.py" else packages[:-1]
    while packages and folders and packages.pop() == folders[-1]:
        file = f"{folders.pop()}/{file}"
    return file


def frame_entry(frame: FrameType) -> Frame:
    function = getattr(frame.f_code, "co_qualname", frame.f_code.co_name)
    return {"file": relative_path(frame), "line": frame.f_lineno or 0, "function": function}


def users_frames(frame: FrameType | None) -> list[Frame]:
    """The innermost first. For code that runs too seldom to need SourceLines' caches."""
    frames: list[Frame] = []
    while frame is not None and len(frames) < MOST_FRAMES:
        frames += [frame_entry(frame)] if kind_of(frame) is Code.USERS else []
        frame = frame.f_back
    return frames


def users_code(frame: FrameType | None) -> CodeType | None:
    """The innermost."""
    while frame is not None and kind_of(frame) is not Code.USERS:
        frame = frame.f_back
    return None if frame is None else frame.f_code


class SourceLines:
    def __init__(self) -> None:
        self.frames: list[Frame] = []
        # By id, since hashing a code object is slow. Keeping it alive keeps its id its own.
        self.codes: dict[int, tuple[Code, CodeType]] = {}
        self.frame_numbers: dict[tuple[int, int], int] = {}
        self.line_numbers: dict[tuple[str, int, str], int] = {}
        # For each thread, the autograd nodes that it made up to each number, and where.
        self.made: dict[int, tuple[list[int], list[Site]]] = defaultdict(lambda: ([], []))
        self.forward_thread = threading.get_ident()
        self.latest: Stack = ()

    def number_of(self, frame: FrameType) -> int:
        entry = frame_entry(frame)
        key = (entry["file"], entry["line"], entry["function"])
        if key not in self.line_numbers:
            self.line_numbers[key] = len(self.frames)
            self.frames.append(entry)
        self.frame_numbers[id(frame.f_code), frame.f_lasti] = self.line_numbers[key]
        return self.line_numbers[key]

    def walk(
        self, frame: FrameType | None, from_apply: bool = False
    ) -> tuple[Stack, FrameType | None]:
        """The user's frames up to the autograd engine's, and that one if it was reached.

        `from_apply` leaves out those inside an autograd.Function.
        """
        stack: list[int] = []
        codes, numbers = self.codes, self.frame_numbers
        while frame is not None and len(stack) < MOST_FRAMES:
            code = id(frame.f_code)
            if code not in codes:
                codes[code] = kind_of(frame), frame.f_code
            kind = codes[code][0]
            if kind is Code.USERS:
                number = numbers.get((code, frame.f_lasti))
                stack.append(self.number_of(frame) if number is None else number)
            elif kind is Code.OVERRIDE or (kind is Code.APPLY and from_apply):
                stack.clear()
            elif kind is Code.ENGINE:
                return tuple(stack), frame
            frame = frame.f_back
        return tuple(stack), None

    def note_autograd_nodes(self, call: int) -> None:
        """Call before each operator, views too. Its autograd node has just been made."""
        newest, (numbers, sites) = next_autograd_number() - 1, self.made[threading.get_ident()]
        if not numbers or newest > numbers[-1]:
            # A Function runs its forward() without gradients, and has the one node.
            stack, _ = self.walk(sys._getframe(), from_apply=not torch.is_grad_enabled())
            sites.append((stack, call))
            numbers.append(newest)

    def here(self, call: int) -> Site:
        """In a backward pass: any hand-written backward or hook, then the forward operator."""
        stack, engine = self.walk(sys._getframe())
        node = running_autograd_node()
        if node is None:
            if stack:
                self.latest, self.forward_thread = stack, threading.get_ident()
            return stack or self.latest, call  # a backend's thread may run no line of the user's
        # A device's backward thread has no frame of the call that started it.
        numbers, sites = self.made[threading.get_ident() if engine else self.forward_thread]
        position = bisect_left(numbers, autograd_number(node))
        if position < len(sites):
            callers, made_in = sites[position]
        else:  # it adds to a parameter's .grad, and has no forward operator
            callers, made_in = self.walk(engine.f_back)[0] if engine else self.latest, NO_CALL
        return (stack + callers)[:MOST_FRAMES], made_in if call == NO_CALL else call

    def forget_calls(self) -> None:
        for _, sites in self.made.values():
            sites[:] = [(stack, NO_CALL) for stack, _ in sites]
