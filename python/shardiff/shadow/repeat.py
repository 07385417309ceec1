"""Running one operator twice, and keeping the second results as the first ones' twins."""

from __future__ import annotations

import math
from array import array
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardiff.compat import in_backward, storage_key, tree_leaves, tree_map
from shardiff.format.schema import Phase, Sources
from shardiff.record.norm_forms import default_epsilon
from shardiff.record.obstacles import is_out_of_memory
from shardiff.record.rules import NARROW_ARGUMENTS, Jump, Route
from shardiff.shadow import choices
from shardiff.shadow.attention_watch import AttentionWatch
from shardiff.shadow.checksums import storage_as
from shardiff.shadow.clipping import ClipWatch
from shardiff.shadow.flex import call_in_pieces
from shardiff.shadow.form_checks import FormChecks, Widen
from shardiff.shadow.kept_state import KeptStateWatch
from shardiff.shadow.nodes import OperatorNodes
from shardiff.shadow.operands import Operands, is_rounded, wide_dtype
from shardiff.shadow.operators import Operator, Use
from shardiff.shadow.pages import (
    INDEXED_READS,
    INDEXED_WRITES,
    SMALLEST_PAGED,
    PagedView,
    Pages,
    run_indexed,
)
from shardiff.shadow.parking import goes_by_rows, run_by_rows
from shardiff.shadow.twins import NOTHING, Memory, byte_range, covers_storage
from shardiff.shadow.wide_forms import WIDE_FORMS, NoWideForm
from shardiff.tensors import dtype_name, has_values, is_float, tensors_in


def as_list(result: Any) -> list[Any]:
    return list(result) if isinstance(result, (tuple, list)) else [result]


def shaped_like(tensor: Tensor, twin: Tensor) -> Tensor:
    """Versions of a kernel differ in dimensions of 1, as cuDNN's log-sum-exp does."""
    if twin.shape != tensor.shape and twin.squeeze().shape == tensor.squeeze().shape:
        return twin.reshape(tensor.shape)
    return twin


def unrounded(number: float) -> float:
    """rms_norm rounds its epsilon to fp32 before it adds it, and a norm in Python does not."""
    short = float(f"{number:.2g}")
    return short if 0 < number < 1 and array("f", [short])[0] == number else number


def run_wide(func: Any, operator: Operator, count: int, wide: dict[str, Any]) -> Any:
    """The first `count` arguments are positional. Returns NotImplemented if it cannot run."""
    values = list(wide.values())
    form = WIDE_FORMS.get(operator.name)
    try:
        if form is not None:
            return form.call(func, wide)
        if isinstance(wide.get("self"), PagedView):
            return run_indexed(operator.name, **wide)
        return func(*values[:count], **dict(zip(list(wide)[count:], values[count:], strict=True)))
    except (RuntimeError, NoWideForm) as error:
        if is_out_of_memory(error):
            raise
        return NotImplemented


class Repeater:
    def __init__(self, operands: Operands) -> None:
        self.operands, self.twins, self.observer = operands, operands.twins, operands.observer
        self.clipping = ClipWatch(self.observer)
        self.attention = AttentionWatch(self.observer)
        self.kept_state = KeptStateWatch(operands)
        self.nodes = OperatorNodes(operands)
        self.form_checks = FormChecks(operands)

    def read_operands(self, operator: Operator, named: dict[str, Any]) -> Use:
        use = Use(operator, named)
        ignores_self = operator.rule.ignores_self or named.get("beta") == 0
        for name, value in named.items():
            is_written = name in operator.written
            if name == "self" and ignores_self and not is_written:
                continue
            for position, tensor in enumerate(tensors_in(value)):
                if is_written and has_values(tensor):
                    self.observer.before_write(tensor, operator.rule.is_cast)
                self.operands.note_use(tensor, is_written)
                (use.targets if is_written else use.inputs).append(tensor)
                is_unread = name in operator.overwritten or (name == "self" and ignores_self)
                if not is_written:
                    self.operands.note_if_table(tensor)
                sources = self.operands.read(tensor, is_unread)
                if operator.name.startswith("aten::_foreach") and isinstance(value, list):
                    use.by_position[position] = use.by_position.get(position, NOTHING) | sources
                else:
                    use.sources |= sources
        return use

    def as_floats(self, target: Tensor, source: Any) -> tuple[Tensor, ...]:
        """deepcopy() copies a whole storage as bytes. If these are such, gives their floats."""
        pair = (target, source)
        if not all(
            isinstance(t, Tensor) and t.dtype == torch.uint8 and has_values(t) for t in pair
        ):
            return ()
        memory = self.twins.find(source)
        is_whole = all(t.is_contiguous() and covers_storage(t) for t in pair)
        if memory is None or memory.dtype is None or not is_whole or target.shape != source.shape:
            return ()
        return tuple(storage_as(each, memory.dtype, 0, memory.size) for each in pair)

    def repeat(self, func: Any, operator: Operator, args: Any, kwargs: Any) -> Any:
        """The host waits for a device once, at the end, for all checksums and counts together.

        So no twin is still being computed when the program goes on to another stream.
        """
        if operator.name == "aten::copy_" and (floats := self.as_floats(*args[:2])):
            self.repeat(func, operator, floats, {})
            return args[0]
        named = operator.bind(args, kwargs)
        with self.twins.readback.batch():
            use = self.read_operands(operator, named)
            raw_writes = self.twins.raw_writes
            # Twins of what is about to be written must be made from its values before.
            if use.is_repeated() and use.has_floats():
                use.wide_named = self.wide_arguments(use)
            inputs = self.inputs_to_hold(use)
            result = func(*args, **kwargs)
            use.results = as_list(result)
            wide = self.store_twins(func, len(args), use)
            is_held = inputs is not None and wide is not NotImplemented
            finish_holding = self.hold_to_form(func, use, inputs) if is_held else None
        if finish_holding is not None:
            finish_holding()
        if self.twins.raw_writes != raw_writes:
            with self.twins.readback.batch():
                use, wide = self.store_twins_again(func, len(args), use)
        if use.makes_host_wait():
            self.operands.streams.note_wait()
        self.note_kind(use)
        if wide is not NotImplemented and not operator.is_random(named):
            if isinstance(result, float):  # .item(): Python may feed it back into both runs
                if abs(wide - result) >= 1 and choices.has_rounded_integers(
                    args[0], use.wide_named["self"]
                ):
                    self.observer.event("rounded-integer", operator.name, dtype_name(args[0].dtype))
                return wide if math.isfinite(result) else result
            use.sources |= self.steer(use, as_list(wide)) | self.note_rounding(use)
            self.attention.note(operator, use.wide_named)
        self.clipping.note(use)
        lineages = self.kept_state.before_nodes(use)
        self.nodes.add_results(use)
        self.kept_state.after_nodes(use, lineages)
        self.note_softmax(use)
        return result

    def note_softmax(self, use: Use) -> None:
        rule, given = use.operator.rule, use.wide_named.get("self")
        if not (rule.is_softmax or rule.is_log_softmax) or given is None or not given.numel():
            return
        is_last = given.dim() and as_list(use.named["dim"]) in ([-1], [given.dim() - 1])
        if is_last and not self.observer.running and not in_backward():
            node = self.operands.memory_of(use.results[0]).last_write
            self.observer.note_softmax(node, rule.is_log_softmax, given)

    def caches_in(self, use: Use) -> dict[str, tuple[Pages, Pages]]:
        """The arguments that this operator only indexes, and that have no whole twin."""
        operator, named = use.operator, use.named
        form = WIDE_FORMS.get(operator.name)
        if form is not None:
            names = [name for place, name in enumerate(operator.arguments) if place in form.caches]
        else:
            is_indexed = operator.name in INDEXED_READS + INDEXED_WRITES
            names = ["self"] if is_indexed and not named.get("accumulate") else []
        found = {}
        for name in names:
            if not isinstance(tensor := named.get(name), Tensor) or not has_values(tensor):
                continue
            memory = self.operands.memory_of(tensor)
            is_large = memory.size >= SMALLEST_PAGED and not torch.is_grad_enabled()
            if name in operator.written and (form is not None or is_large):
                self.twins.page(tensor, memory, form is not None and form.packs_caches)
            if memory.pages is not None and memory.dtype == tensor.dtype:
                found[name] = memory.pages
        return found

    def inputs_to_hold(self, use: Use) -> dict[str, Any] | None:
        """The real arguments as they are before the call, if it is to be held to a wide form."""
        form = WIDE_FORMS.get(use.operator.name)
        if form is None or not form.is_held or not use.wide_named:
            return None
        return use.named | {
            name: tree_map(lambda x: x.clone() if isinstance(x, Tensor) else x, use.named[name])
            for name in (use.operator.written & use.named.keys()) - use.caches.keys()
        }

    def hold_to_form(self, func: Any, use: Use, inputs: Any) -> Callable[[], None]:
        operator, form = use.operator, WIDE_FORMS[use.operator.name]

        def results_of(results: list[Any], named: dict[str, Any]) -> list[Any]:
            written = [named.get(name) for name in sorted(operator.written - use.caches.keys())]
            return tensors_in(written) + [each for result in results for each in as_list(result)]

        def run_form(widen: Widen) -> list[Any]:
            def widen_leaf(leaf: Any) -> Any:
                if not isinstance(leaf, Tensor):
                    return self.operands.widen(leaf)
                return widen(leaf) if is_float(leaf) else leaf.clone()

            caches = {name: PagedView(inputs[name], own[1]) for name, own in use.caches.items()}
            wide = self.operands.wide_arguments(
                operator, inputs | caches, True, lambda value, _: tree_map(widen_leaf, value)
            )
            return results_of(as_list(form.call(func, wide)), wide)

        results = results_of(use.results, use.named)
        given = use.inputs + use.targets
        return self.form_checks.hold(operator.name, given, results, run_form, form.is_built_in)

    def adopt_result(self, name: str, tensor: Tensor, twin: Tensor, sources: Sources) -> None:
        """Of a function that has a wide form. Integers stay as the function made them."""
        tensor = tensor.detach()
        if is_float(tensor):
            memory = self.twins.find(tensor) or self.twins.add(tensor)
            self.twins.adopt(tensor, memory, twin, is_fresh=False)
        self.note_writes(name, [], [tensor], sources)

    def note_writes(
        self, name: str, given: list[Tensor], written: list[Tensor], sources: Sources
    ) -> None:
        """Of a kernel that is no operator, once it has written these tensors and their twins."""
        operator = Operator(
            name, Route.REPEAT, (), frozenset(["out"]), frozenset(["out"]), False, False
        )
        use = Use(operator, {"given": given, "out": written}, targets=written, sources=sources)
        with self.twins.readback.batch():
            for tensor in written:
                self.observer.before_write(tensor, False)
                self.operands.note_use(tensor, writes=True)
                self.twins.note_written(tensor, self.operands.memory_of(tensor))
        for footprint in self.operands.footprints:  # a custom operator around it cannot take fp64
            footprint.has_effects = True
        lineages = self.kept_state.before_nodes(use)
        self.nodes.add_results(use)
        self.kept_state.after_nodes(use, lineages)

    def note_kind(self, use: Use) -> None:
        """Of the operators that the judge must know to have run."""
        operator, observer = use.operator, self.observer
        if operator.rule.finds_overflow and not observer.running and not in_backward():
            observer.event("overflow-check", operator.name)
        elif operator.rule.is_singular and observer.graph.phase is Phase.FORWARD:
            observer.event("singular", operator.name)
        rate = use.named.get("lr") if "fused" in operator.name else None
        if isinstance(rate, Tensor) and is_rounded(rate):
            what = "a learning rate that is a tensor"
            observer.event("constant", what, dtype_name(rate.dtype), value=float(rate))

    def wide_arguments(self, use: Use) -> dict[str, Any]:
        if goes_by_rows(use.operator.name, use.named):
            twins = self.twins
            twins.parking.make_room(0)
            return self.operands.wide_arguments(
                use.operator,
                use.named,
                True,
                lambda x, _: twins.wherever(x) if isinstance(x, Tensor) else self.operands.widen(x),
            )
        use.caches = self.caches_in(use)
        caches = {name: PagedView(use.named[name], own[0]) for name, own in use.caches.items()}
        wide = self.operands.wide_arguments(use.operator, use.named | caches, use.has_floats())
        if use.operator.name == "aten::_fused_rms_norm" and wide["eps"] is None:
            wide["eps"] = default_epsilon(use.named["input"].dtype)  # and not fp64's
        if use.operator.rule.adds and type(wide.get("other")) is float:
            wide["other"] = unrounded(wide["other"])
        return wide

    def store_twins(self, func: Any, positional: int, use: Use, can_repeat: bool = True) -> Any:
        """Gives the results their twins and checksums. Returns the twins, or NotImplemented."""
        wide: Any = NotImplemented
        if use.operator.is_random(use.named):
            wide = self.note_random(use)
        elif use.is_repeated() and (use.has_floats() or use.float_results()):
            if can_repeat:
                use.wide_named = use.wide_named or self.wide_arguments(use)
                run = partial(run_wide, func, use.operator, positional)
                if goes_by_rows(use.operator.name, use.named):
                    wide = run_by_rows(use.operator.name, run, use.wide_named, use.inputs[0].device)
                else:
                    wide = run(use.wide_named)
            if wide is NotImplemented:
                what = use.operator.name if can_repeat else self.operands.writer
                for tensor in use.float_results()[:1]:
                    use.sources |= self.operands.lose(what, tensor.dtype)
            elif (deviations := choices.deviations(use, as_list(wide))) is not None:
                self.twins.readback.ask(deviations, use.deviations.extend)
        self.note_targets(use, wide is not NotImplemented)
        self.note_new_tensors(use, [] if wide is NotImplemented else as_list(wide))
        return wide

    def store_twins_again(self, func: Any, positional: int, first: Use) -> tuple[Use, Any]:
        """A raw write to an operand was noticed only after its stale twin had been used.

        What the operator changed in place cannot be computed again, and gets its real values.
        """
        operator = first.operator
        use = self.read_operands(operator, first.named)
        use.results = first.results
        for tensor in use.new_tensors():
            self.operands.memory_of(tensor).twin = None
        targets = {storage_key(t) for t in use.targets if has_values(t)}
        read = {storage_key(t) for t in use.inputs if has_values(t)}
        can_repeat = not targets or (
            operator.written == operator.overwritten and not targets & read
        )
        return use, self.store_twins(
            func, positional, use, can_repeat and not use.named.get("accumulate")
        )

    def note_random(self, use: Use) -> Any:
        """Random numbers are exact as they are. What is computed from them needs a twin."""
        # Integers that are drawn outside the model are its data, which is compared anyway.
        if self.observer.running or use.float_results():
            use.sources |= self.observer.event("random", use.operator.name)
        if use.operator.name == "aten::native_dropout":
            kept = 1 - use.named["p"]
            return self.operands.widen(use.named["input"]) * use.results[1] / (kept or 1)
        if any(is_float(tensor) for tensor in use.inputs):
            for tensor in use.float_results()[:1]:
                use.sources |= self.operands.lose(use.operator.name, tensor.dtype)
        return NotImplemented

    def steer(self, use: Use, wide: list[Any]) -> Sources:
        name, count = use.operator.name, sum(use.deviations)
        if use.operator.rule.jump in (Jump.STEP, Jump.KINK):
            near = use.deviations[-1] if use.operator.rule.jump is Jump.KINK else 0
            return self.observer.event("flipped" if count > near else "kink", name, count=count)
        if not count:
            is_choice = use.operator.rule.jump is Jump.CHOICE and use.deviations
            return self.observer.event("choice", name) if is_choice else NOTHING
        # The program must still learn of an overflow.
        floats = [t for t in use.inputs if is_float(t) and has_values(t)]
        if not all(t.isfinite().equal(self.operands.widen(t).isfinite()) for t in floats):
            return NOTHING
        if len(self.observer.running) > 1 and self.observer.is_scoring and not self.observer.step:
            flips = choices.flips(use, wide)
            self.observer.flips += [{"call": self.observer.graph.call(), **each} for each in flips]
        choices.follow_twin(use, wide)
        for tensor in filter(has_values, use.float_results()):
            self.twins.note_written(tensor, self.operands.memory_of(tensor))
        for tensor in floats:
            if choices.has_rounded_integers(tensor, self.operands.widen(tensor)):
                return self.observer.event("rounded-integer", name, dtype_name(tensor.dtype), count)
        return self.observer.event("near-tie", name, count=count)

    def note_rounding(self, use: Use) -> Sources:
        """Marks the steps after which a real value may be much further from its twin."""
        name = use.operator.name
        if "attention" in name or "flash_attn" in name:
            return self.observer.event("fused-attention", name)
        results = use.float_results()
        is_cast = use.operator.rule.is_cast and results and use.inputs and is_float(use.inputs[0])
        if is_cast and results[0].dtype.itemsize < use.inputs[0].dtype.itemsize:
            return self.observer.event("cast", name, dtype_name(results[0].dtype))
        return NOTHING

    def note_targets(self, use: Use, has_twins: bool) -> None:
        operator = use.operator
        for name in operator.written:
            for position, tensor in enumerate(tensors_in(use.named.get(name))):
                if not has_values(tensor):
                    continue
                memory = self.operands.memory_of(tensor)
                if not has_twins or name in NARROW_ARGUMENTS or not is_float(tensor):
                    self.take_real_values(tensor, memory)
                elif name in operator.overwritten and name not in use.caches:
                    # out= may have been resized, away from its twin.
                    wide = tensors_in(use.wide_named[name])[position]
                    twin = self.twins.view(tensor, memory, create=True)
                    if twin is not None and twin.data_ptr() != wide.data_ptr():
                        twin.copy_(wide)
                if is_float(tensor) or memory.twin is not None:
                    self.twins.note_written(tensor, memory)
                memory.is_blank = False
                for footprint in self.operands.footprints:
                    footprint.note_write(tensor)

    def take_real_values(self, tensor: Tensor, memory: Memory) -> None:
        twin = self.twins.view(tensor, memory) if is_float(tensor) and not memory.pages else None
        if twin is not None:
            twin.copy_(tensor)
        else:
            self.twins.retake(tensor, memory, *byte_range(tensor))

    def note_new_tensors(self, use: Use, wide: list[Any]) -> None:
        new = set(map(id, use.new_tensors()))
        taken = {storage_key(t) for t in tensors_in(list(use.wide_named.values())) if has_values(t)}
        for position, result in enumerate(use.results):
            twins = tensors_in(wide[position]) if position < len(wide) else []
            for number, tensor in enumerate(tensors_in(result)):
                if id(tensor) not in new:
                    continue
                memory = self.twins.find(tensor) or self.twins.add(tensor)
                for footprint in self.operands.footprints:
                    footprint.note_new(tensor)
                if not is_float(tensor):
                    continue
                twin = shaped_like(tensor, twins[number]) if number < len(twins) else None
                if twin is not None and twin.shape == tensor.shape and has_values(twin):
                    self.twins.adopt(tensor, memory, twin, storage_key(twin) not in taken)
                    taken.add(storage_key(twin))
                    if twin.dtype != wide_dtype(twin.dtype):
                        memory.sources |= self.operands.lose(use.operator.name, twin.dtype)
                elif twin is not None and tensor.numel() > 0:
                    memory.sources |= self.operands.lose(use.operator.name, tensor.dtype)
                self.twins.note_written(tensor, memory)

    def relocate(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Takes the twins along, when cuDNN packs an RNN's weights into the buffer it returns."""
        sources = self.operands.read_all(args[0])
        twins = [self.operands.widen(weight) for weight in args[0]]
        buffer = func(*args, **kwargs)
        memory = self.twins.add(buffer, sources)
        for weight, twin in zip(args[0], twins, strict=True):
            if storage_key(weight) == storage_key(buffer):
                self.operands.widen(weight, written=True).copy_(twin)
        self.twins.note_written(buffer, memory)
        return buffer

    def repeat_higher_order(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Such as flex_attention."""
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        sources = self.operands.read_all(tensors)
        result = call_in_pieces(func, args, kwargs)
        wide = tree_leaves(call_in_pieces(func, *tree_map(self.operands.widen, (args, kwargs))))
        operator = Operator(func.name(), Route.REPEAT, (), frozenset(), frozenset(), False, False)
        use = Use(operator, {}, inputs=tensors, results=tree_leaves(result), sources=sources)
        with self.twins.readback.batch():
            self.note_new_tensors(use, [w.clone() if isinstance(w, Tensor) else w for w in wide])
        self.nodes.add_results(use)
        return result
