"""The dispatch mode that sends each operator where its twin is looked after."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch.utils._python_dispatch import TorchDispatchMode

from shardiff.obstacles import is_out_of_memory, out_of_memory
from shardiff.shadow.collectives import Collectives
from shardiff.shadow.custom import CustomOperators
from shardiff.shadow.operands import Operands
from shardiff.shadow.operators import Operator, Route, operator_of
from shardiff.shadow.repeat import Repeater
from shardiff.shadow.wide_forms import WIDE_FORMS
from shardiff.tensors import has_values

IMPORTS = {"aten::lift_fresh", "aten::set_"}


class TwinMode(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, operands: Operands) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.operands = operands
        self.repeater = Repeater(operands)
        self.custom = CustomOperators(operands)
        self.collectives = Collectives(operands)
        self.is_over = False  # a thread or a forked worker may outlive the capture

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.is_over:
            return func(*args, **kwargs)
        wrappers = [
            t.__name__ for t in types if t.__torch_dispatch__ is not Tensor.__torch_dispatch__
        ]
        # A DTensor comes back as operators on its local tensors, and on fake ones to find shapes.
        if any(name != "FakeTensor" for name in wrappers):
            return NotImplemented
        if wrappers or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
            return func(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            try:
                if isinstance(func, torch._ops.HigherOrderOperator):
                    return self.repeater.repeat_higher_order(func, args, kwargs)
                return self.route(func, operator_of(func), args, kwargs)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error) or self.operands.observer.obstacle is not None:
                    raise
                obstacle = out_of_memory(f"at {func.name()}")
                self.operands.observer.note_obstacle(obstacle)
                raise torch.OutOfMemoryError(f"shardiff: {obstacle}\n{error}") from error

    def route(self, func: Any, operator: Operator, args: Any, kwargs: Any) -> Any:
        route = Route.REPEAT if operator.name in WIDE_FORMS else operator.route
        if operator.name == "aten::copy_" and self.collectives.is_delivery(*args[:2]):
            route = Route.PASS
        in_flight = self.collectives.in_flight
        if in_flight.collectives and route is not Route.PASS:
            in_flight.poll()
        if route is Route.REPEAT:
            return self.repeater.repeat(func, operator, args, kwargs)
        if route is Route.COLLECTIVE:
            return self.collectives.communicate(func, operator, args, kwargs)
        if route is Route.RELOCATE:
            return self.repeater.relocate(func, args, kwargs)
        if route is Route.ENTER:
            return self.custom.enter(self, func, operator, args, kwargs)
        if route is Route.DECOMPOSE:
            with self:
                return func._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        result = func(*args, **kwargs)
        if route is Route.ALLOCATE and has_values(result):
            self.operands.twins.add_blank(result)
            for footprint in self.operands.footprints:
                footprint.note_new(result)
        elif operator.name == "_c10d_functional::wait_tensor" and has_values(result):
            in_flight.note_wait(tensor=result)
        elif operator.name == "aten::record_stream" and has_values(args[0]):
            memory = self.operands.twins.find(args[0])
            if memory is not None and memory.twin is not None:
                func(memory.twin, *args[1:], **kwargs)
        elif operator.name in IMPORTS:
            self.operands.note_import(result)
        return result
