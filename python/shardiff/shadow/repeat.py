"""Running one operator twice, and keeping the second results as the first ones' twins."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from shardiff.observer import Sources
from shardiff.shadow import choices, operators
from shardiff.shadow.attention_watch import AttentionWatch
from shardiff.shadow.clipping import ClipWatch
from shardiff.shadow.operands import Operands, wide_dtype
from shardiff.shadow.operators import Operator, Route, Use, tensors_in
from shardiff.shadow.twins import NOTHING, Memory, byte_range, covers_storage
from shardiff.shadow.wide_forms import WIDE_FORMS, NoWideForm
from shardiff.tensors import dtype_name, has_values, is_float

CASTS = {"aten::_to_copy", "aten::copy_", "aten::_foreach_copy_", "aten::_chunk_cat"}


def as_list(result: Any) -> list[Any]:
    return list(result) if isinstance(result, (tuple, list)) else [result]


def storage_key(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def run_wide(func: Any, operator: Operator, count: int, wide: dict[str, Any]) -> Any:
    """The first `count` arguments are positional. Returns NotImplemented if it cannot run."""
    values = list(wide.values())
    form = WIDE_FORMS.get(operator.name)
    try:
        if form is not None:
            return form.call(func, wide)
        if operator.name in operators.WITH_WORKSPACE:
            return NotImplemented
        return func(*values[:count], **dict(zip(list(wide)[count:], values[count:], strict=True)))
    except (RuntimeError, NoWideForm):
        return NotImplemented


class Repeater:
    def __init__(self, operands: Operands) -> None:
        self.operands, self.twins, self.observer = operands, operands.twins, operands.observer
        self.clipping = ClipWatch(self.observer)
        self.attention = AttentionWatch(self.observer)

    def read_operands(self, operator: Operator, named: dict[str, Any]) -> Use:
        use = Use(operator, named)
        ignores_self = operator.name in operators.SHAPED_LIKE or named.get("beta") == 0
        for name, value in named.items():
            is_written = name in operator.written
            if name == "self" and ignores_self and not is_written:
                continue
            for position, tensor in enumerate(tensors_in(value)):
                if is_written and has_values(tensor):
                    self.observer.before_write(storage_key(tensor))
                (use.targets if is_written else use.inputs).append(tensor)
                is_unread = name in operator.overwritten or (name == "self" and ignores_self)
                sources = self.operands.read(tensor, is_unread)
                if operator.name.startswith("aten::_foreach") and isinstance(value, list):
                    use.by_position[position] = use.by_position.get(position, NOTHING) | sources
                else:
                    use.sources |= sources
        return use

    def repeat(self, func: Any, operator: Operator, args: Any, kwargs: Any) -> Any:
        named = operator.bind(args, kwargs)
        use = self.read_operands(operator, named)
        has_floats = any(is_float(t) for value in named.values() for t in tensors_in(value))
        is_random = operator.is_random(named)
        is_repeated = not is_random and operator.name not in operators.EXACT
        is_repeated = is_repeated and not any(t.is_meta for t in use.inputs + use.targets)
        # Twins of what is about to be written must be made from its values before.
        if is_repeated and has_floats:
            use.wide_named = self.operands.wide_arguments(operator, named, True)

        result = func(*args, **kwargs)

        use.results = as_list(result)
        wide = NotImplemented
        if is_random:
            wide = self.note_random(use)
        elif is_repeated and (has_floats or use.float_results()):
            use.wide_named = use.wide_named or self.operands.wide_arguments(operator, named, False)
            wide = run_wide(func, operator, len(args), use.wide_named)
            if wide is NotImplemented:
                for tensor in use.float_results()[:1]:
                    use.sources |= self.operands.lose(operator.name, tensor.dtype)
            elif isinstance(result, float):  # .item(): Python may feed it back into both runs
                return wide if math.isfinite(result) else result
            else:
                use.sources |= self.steer(use, as_list(wide)) | self.note_rounding(use)
                self.attention.note(operator.name, use.wide_named)
        self.note_targets(use, wide is not NotImplemented)
        self.note_new_tensors(use, [] if wide is NotImplemented else as_list(wide))
        self.clipping.note(use)
        return result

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
        name = use.operator.name
        if name in choices.STEPS or name in choices.KINKS:
            count = choices.other_sides(name, use.named, use.wide_named, use.results[0], wide[0])
            return self.observer.event("flipped" if count else "kink", name, count=count)
        floats = [t for t in use.inputs if is_float(t) and has_values(t)]
        if name in WIDE_FORMS or not floats:
            return NOTHING
        if not choices.differ(name, use.results, wide):
            return self.observer.event("choice", name) if name in choices.CHOOSING else NOTHING
        # The program must still learn of an overflow.
        if not all(t.isfinite().equal(self.operands.widen(t).isfinite()) for t in floats):
            return NOTHING
        count = choices.follow_twin(name, use.named, use.results, wide)
        return self.observer.event("near-tie", name, count=count)

    def note_rounding(self, use: Use) -> Sources:
        """Marks the steps after which a real value may be much further from its twin."""
        name = use.operator.name
        if "attention" in name or "flash_attn" in name:
            return self.observer.event("fused-attention", name)
        results = use.float_results()
        is_cast = name in CASTS and results and use.inputs and is_float(use.inputs[0])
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
                if not has_twins or name in operators.NARROW_ARGUMENTS or not is_float(tensor):
                    self.take_real_values(tensor, memory)
                elif name in operator.overwritten:  # out= may have been resized, away from its twin
                    wide = tensors_in(use.wide_named[name])[position]
                    twin = self.twins.view(tensor, memory, create=True)
                    if twin is not None and twin.data_ptr() != wide.data_ptr():
                        twin.copy_(wide)
                own = use.sources | use.by_position.get(position, NOTHING)
                memory.sources = own if covers_storage(tensor) else memory.sources | own
                if is_float(tensor) or memory.twin is not None:
                    self.twins.note_written(tensor, memory)
                memory.is_blank = False

    def take_real_values(self, tensor: Tensor, memory: Memory) -> None:
        twin = self.twins.view(tensor, memory) if is_float(tensor) else None
        if twin is not None:
            twin.copy_(tensor)
        else:
            self.twins.retake(tensor, memory, *byte_range(tensor))

    def note_new_tensors(self, use: Use, wide: list[Any]) -> None:
        known = {storage_key(t) for t in use.inputs + use.targets if has_values(t)}
        taken = {storage_key(t) for t in tensors_in(list(use.wide_named.values())) if has_values(t)}
        for position, result in enumerate(use.results):
            twins = tensors_in(wide[position]) if position < len(wide) else []
            for number, tensor in enumerate(tensors_in(result)):
                if not has_values(tensor) or storage_key(tensor) in known:
                    continue
                sources = use.sources | use.by_position.get(position, NOTHING)
                memory = self.twins.find(tensor) or self.twins.add(tensor)
                memory.sources |= sources
                if not is_float(tensor):
                    continue
                twin = twins[number] if number < len(twins) else None
                if twin is not None and twin.shape == tensor.shape and has_values(twin):
                    self.twins.adopt(tensor, memory, twin, storage_key(twin) not in taken)
                    taken.add(storage_key(twin))
                    if twin.dtype != wide_dtype(twin.dtype):
                        memory.sources |= self.operands.lose(use.operator.name, twin.dtype)
                elif twin is not None and tensor.numel() > 0:
                    memory.sources |= self.operands.lose(use.operator.name, tensor.dtype)
                self.twins.note_written(tensor, memory)

    def repeat_higher_order(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Such as flex_attention."""
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        sources = NOTHING.union(*map(self.operands.read, tensors))
        result = func(*args, **kwargs)
        wide = tree_leaves(
            func(*tree_map(self.operands.widen, args), **tree_map(self.operands.widen, kwargs))
        )
        operator = Operator(func.name(), Route.REPEAT, (), frozenset(), frozenset(), False, False)
        use = Use(operator, {}, inputs=tensors, results=tree_leaves(result), sources=sources)
        self.note_new_tensors(use, [w.clone() if isinstance(w, Tensor) else w for w in wide])
        return result
