"""The dispatch mode that sends each operator where its twin is looked after."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from shardiff.compat import (
    HigherOrderOperator,
    TorchDispatchMode,
    call_composite,
    in_fake_mode,
    storage_key,
    without_function_modes,
)
from shardiff.record.obstacles import is_out_of_memory, out_of_memory
from shardiff.record.rules import Route
from shardiff.shadow.collectives import Collectives
from shardiff.shadow.custom import CustomOperators
from shardiff.shadow.operands import Operands
from shardiff.shadow.operators import Operator, operator_of
from shardiff.shadow.parking import foreach_pieces
from shardiff.shadow.repeat import Repeater
from shardiff.shadow.wide_forms import WIDE_FORMS
from shardiff.tensors import has_values, is_float, tensors_in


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
        if wrappers or in_fake_mode():
            return func(*args, **kwargs)
        graph = self.operands.observer.graph
        graph.lines.note_autograd_nodes(graph.call())
        with without_function_modes():
            try:
                if self.operands.inside.form:
                    return self.run_without_twins(func, args, kwargs)
                if isinstance(func, HigherOrderOperator):
                    return self.repeater.repeat_higher_order(func, args, kwargs)
                return self.route(func, operator_of(func), args, kwargs)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error) or self.operands.observer.obstacle is not None:
                    raise
                obstacle = out_of_memory(f"at {func.name()}")
                self.operands.observer.note_obstacle(obstacle)
                raise torch.OutOfMemoryError(f"shardiff: {obstacle}\n{error}") from error

    def run_without_twins(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Inside a function whose results get their twins from its wide form."""
        result, twins = func(*args, **kwargs), self.operands.twins
        given = {storage_key(t) for t in tensors_in([*args, *kwargs.values()]) if has_values(t)}
        for tensor in filter(has_values, tensors_in(result)):
            if is_float(tensor) and storage_key(tensor) not in given:
                twins.add_untwinned(tensor, self.operands.observer.graph.here()[0])
        return result

    def route(self, func: Any, operator: Operator, args: Any, kwargs: Any) -> Any:
        # TorchScript asks for the value of a tensor that the mode is given as a number.
        if operator.name == "aten::_local_scalar_dense" and not isinstance(args[0], Tensor):
            return args[0]
        route = Route.REPEAT if operator.name in WIDE_FORMS else operator.route
        if operator.name == "aten::copy_" and self.collectives.is_delivery(*args[:2]):
            route = Route.PASS
        in_flight = self.collectives.in_flight
        if in_flight.collectives and route is not Route.PASS:
            in_flight.poll()
        if route is Route.REPEAT and operator.name.startswith(("aten::_foreach", "aten::_fused_")):
            is_divisible = "out" not in kwargs and (operator.written or "foreach" in operator.name)
            pieces = foreach_pieces(args) if is_divisible else [args]
            results = [self.repeater.repeat(func, operator, each, kwargs) for each in pieces]
            is_list = isinstance(results[0], list)
            return [each for result in results for each in result] if is_list else results[0]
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
                return call_composite(func, args, kwargs)
        if operator.name == "_c10d_functional::wait_tensor" and has_values(args[0]):
            self.operands.races.note_tensor_wait(args[0])
            self.operands.streams.note_wait()
        result = func(*args, **kwargs)
        if route is Route.ALLOCATE and has_values(result):
            self.operands.twins.add_blank(result, self.operands.observer.graph.here()[0])
            for footprint in self.operands.footprints:
                footprint.note_new(result)
        elif operator.name == "_c10d_functional::wait_tensor" and has_values(result):
            self.collectives.messages.note_tensor_wait(result)
            in_flight.note_wait(tensor=result)
        elif operator.name == "aten::record_stream" and has_values(args[0]):
            self.operands.streams.note_record_stream(args[0])
            memory = self.operands.twins.find(args[0])
            if memory is not None and memory.twin is not None and not memory.twin.is_cpu:
                func(memory.twin, *args[1:], **kwargs)
        elif operator.rule.unmerges:
            self.repeater.nodes.note_view(result)
        elif operator.rule.imports:
            self.operands.note_import(result)
        return result
