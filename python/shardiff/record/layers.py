"""The operands and results of linear layers, norms and clipping, to be judged in sigmas."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shardiff.compat import (
    in_backward,
    mode_until_any_thread_leaves,
    next_autograd_number,
    parameters_in,
    unobserved,
)
from shardiff.frameworks.dtensor import local_part
from shardiff.record.attention import sdpa_arguments
from shardiff.record.gradient_hooks import Edge, edge_of, hook_operands, hook_output
from shardiff.record.layer_kinds import declared_layout, layer_kind, layout_of
from shardiff.record.names import ROOT, Names, dotted
from shardiff.record.norm_forms import default_epsilon, norm_form
from shardiff.record.observer import Observer
from shardiff.record.rules import Jump, rule_for
from shardiff.tensors import has_values, local_copy

ATTENTION_NOTE = (
    "The projections inside nn.MultiheadAttention were not captured, and PyTorch does not take "
    "its fused inference path while a capture is running."
)
GATED_NOTE = "Norms that also take a gate or a residual have no reference, and were not captured."

SAMPLED_NOTE = (
    "Past the first {} MB, only a sample of each kind of layer is judged in sigmas, and none has "
    "bitwise figures. --only or only= chooses which layers come first."
)
WHOLE_BYTES = 24 << 20  # on a rank that has twins, which test every element anyway
SAMPLED_LINES = 64  # tokens, and rows of a weight

# The leading arguments of the functions that show which operands a layer really used.
SIGNATURES: dict[Callable[..., Any], tuple[str, ...]] = {
    nn.functional.linear: ("input", "weight", "bias"),
    torch.addmm: ("bias", "input", "weight"),
    nn.functional.layer_norm: ("input", "normalized_shape", "weight", "bias", "eps"),
}


def first_tensor(value: Any) -> Tensor | None:
    items = value if isinstance(value, (tuple, list)) else [value]
    return next((item for item in items if isinstance(item, Tensor)), None)


def has_second_input(arguments: list[Any]) -> bool:
    inputs = [a for a in arguments if isinstance(a, Tensor) and a.is_floating_point()]
    return any(other.shape == inputs[0].shape for other in inputs[1:])


@dataclass
class Call:
    """One call of a layer."""

    name: str
    kind: str
    module: nn.Module | None
    operands: dict[str, Tensor] = field(default_factory=dict)
    edges: dict[str, Edge] = field(default_factory=dict)  # from before any in-place change
    constants: dict[str, Any] = field(default_factory=dict)
    transposed: bool = False  # the weight is [in, out], as in Hugging Face's Conv1D
    is_sampled: bool = False
    width: int = 1  # how many trailing dimensions a norm covers
    first_node: int = field(default_factory=next_autograd_number)


def part_of(call: Call, role: str, tensor: Tensor) -> Tensor:
    """A sampled layer is a smaller one, with the first tokens and the first of its outputs."""
    if not call.is_sampled:
        return tensor
    with unobserved():
        part = local_part(tensor).detach()
        if role in ("input", "output"):
            part = part.reshape(-1, part.shape[-1])[:SAMPLED_LINES]
        if call.kind != "linear" or role == "input":
            return part
        return part[:, :SAMPLED_LINES] if role == "output" else part[:SAMPLED_LINES]


def has_own_rows(call: Call, output: Tensor) -> bool:
    """False for a layer that gathers or scatters its tokens or its outputs."""
    x, y = (local_part(each).shape for each in (call.operands["input"], output))
    width = len(local_part(call.operands["weight"])) if call.kind == "linear" else x[-1]
    return y == (*x[:-1], width)


class LayerRecorder(TorchFunctionMode):
    """Module hooks give each layer's activations, with any collectives inside it included.

    Weights are taken where a function is called with them, since an offloaded layer has its real
    weight only for that moment. Only the first step is kept: later ones use the same kernels.
    """

    def __init__(self, names: Names, observer: Observer, cleanup: ExitStack) -> None:
        super().__init__()
        self.names, self.observer, self.cleanup = names, observer, cleanup
        self.tensors: dict[str, Tensor] = {}
        self.layouts: dict[str, str] = {}
        self.layers: list[dict[str, Any]] = []
        self.notes: list[str] = []
        self.unseen: list[str] = []
        self.skipped: set[str] = set()
        self.layer_names: set[str] = set()
        self.calls: Counter[str] = Counter()
        self.running: list[tuple[str, Call | None]] = []
        # Each one-dimensional parameter, with its layer and role.
        self.vectors: list[tuple[str, str, Tensor]] = []
        self.leaf_gradients: dict[int, list[Tensor]] = {}
        self.note_in_use: Callable[[str, str, Tensor], None] = lambda _path, _name, _tensor: None
        self.paths = {id(module): path for path, module in names.distinct_modules()}
        self.room = WHOLE_BYTES if observer.has_twins else math.inf
        self.sampled_kinds: set[str] = set()
        self.left_out = 0
        self.last_copies: dict[tuple[str, str], Tensor] = {}

    def watch(self) -> None:
        for name, module in self.names.distinct_modules():
            label, kind = name or ROOT, layer_kind(module)
            if kind:
                self.layer_names.add(label)
            if isinstance(module, nn.MultiheadAttention) and ATTENTION_NOTE not in self.notes:
                self.notes.append(ATTENTION_NOTE)
            enter = partial(self.enter, label, kind)
            hooks = [
                module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True),
                module.register_forward_hook(self.leave, always_call=True),
            ]
            if kind:
                hooks.append(module.register_forward_pre_hook(self.after_hooks))
            for hook in hooks:
                self.cleanup.callback(hook.remove)
        self.cleanup.enter_context(mode_until_any_thread_leaves(self))

    def begin(
        self, name: str, kind: str, module: nn.Module | None, x: Tensor | None, weight: Any = None
    ) -> Call | None:
        # Activation checkpointing runs layers again during the backward pass.
        if not self.names.wants(name) or x is None or self.observer.step > 0 or in_backward():
            return None
        if not x.is_floating_point() or not has_values(local_part(x)):
            return None
        self.calls[name] += 1
        call = Call(name if self.calls[name] == 1 else f"{name}#{self.calls[name]}", kind, module)
        call.width = len(getattr(module, "normalized_shape", None) or [0])
        call.transposed = type(module).__name__ == "Conv1D"
        if kind == "linear" and torch.is_autocast_enabled(x.device.type):
            call.constants["autocast"] = str(torch.get_autocast_dtype(x.device.type))
        # Its input, its output and its weight, and their gradients.
        weight = getattr(module, "weight", None) if weight is None else weight
        own = local_part(weight) if isinstance(weight, Tensor) else x[..., :0]
        rows = local_part(x)
        width = max(rows.shape[-1:].numel(), 1)
        outputs = own.numel() // width if own.dim() == 2 else width
        size = 2 * (own.nbytes + rows.nbytes * (width + outputs) // width)
        if size <= self.room:
            self.room -= size
        else:
            self.left_out += 1
            kind_of_name, call.is_sampled = re.sub(r"\d+", "", name), True
            if kind_of_name in self.sampled_kinds or call.width > 1 or call.transposed:
                return None
            self.sampled_kinds.add(kind_of_name)
            call.name, call.constants["sampled"] = f"{name}#sample", True
        self.take(call, "input", x)
        return call

    def enter(self, name: str, kind: str | None, module: nn.Module, args: Any, kwargs: Any) -> None:
        x = first_tensor([*args, *kwargs.values()])
        if kind in ("layernorm", "rmsnorm") and has_second_input([*args, *kwargs.values()]):
            kind = None
            self.skipped |= {name} if self.names.wants(name) else set()
        self.running.append((name, self.begin(name, kind, module, x) if kind else None))

    def after_hooks(self, _module: nn.Module, args: Any) -> None:
        """If a hook has given the layer other values, as by a reduction, those are its input."""
        call, x = self.running[-1][1] if self.running else None, first_tensor(args)
        if call is None or x is None or x is (given := call.operands["input"]):
            return
        with unobserved():
            are_alike = type(x) is type(given) is Tensor and has_values(x)
            are_alike &= (x.shape, x.dtype, x.device) == (given.shape, given.dtype, given.device)
            has_changed = are_alike and not torch.equal(x, given)
        if has_changed:
            call.edges.pop("input", None)
            call.first_node = next_autograd_number()
            self.take(call, "input", x)

    def leave(self, module: nn.Module, _args: Any, result: Any) -> None:
        call, output = self.running.pop()[1] if self.running else None, first_tensor(result)
        if call is None or output is None:
            return
        for role in ("weight", "bias"):
            own = getattr(module, role, None)
            if (
                isinstance(own, Tensor)
                and role not in call.operands
                and has_values(local_part(own))
            ):
                self.take(call, role, own)
        # Megatron returns the bias for its caller to add.
        if getattr(module, "skip_bias_add", False):
            call.operands.pop("bias", None)
            self.tensors.pop(f"{call.name}/bias", None)
        if call.kind != "linear":
            with unobserved():
                self.describe_norm(call, module, output)
        self.finish(call, output)

    def describe_norm(self, call: Call, module: nn.Module, output: Tensor) -> None:
        known = (getattr(module, name, None) for name in ("eps", "variance_epsilon", "epsilon"))
        x, weight, bias = (
            self.tensors.get(f"{call.name}/{r}") for r in ("input", "weight", "bias")
        )
        assert x is not None
        default = default_epsilon(x.dtype)
        call.constants.setdefault("eps", next((eps for eps in known if eps is not None), default))
        # A norm with no gain may hold a single 1 in its place.
        if weight is not None and weight.dim() == 0:
            weight = weight.expand(x.shape[-1]).contiguous()
            call.operands.pop("weight")
        y = local_copy(part_of(call, "output", output)).flatten(-call.width)
        call.kind, gain = norm_form(call.kind, x, y, weight, bias, call.constants["eps"])
        # Where the values cannot tell, as on rows of zeros, Transformer Engine's flag still can.
        if gain is weight and weight is not None and getattr(module, "zero_centered_gamma", False):
            gain = weight if x.any() else weight.float() + 1
        if gain is not None:
            self.tensors[f"{call.name}/weight"] = gain

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        named = dict(zip(SIGNATURES.get(func, ()), args, strict=False)) | kwargs
        name, call = self.running[-1] if self.running else ("", None)
        if not self.observer.has_twins:
            function = getattr(func, "__name__", "")
            if (jump := rule_for(f"python::{function}").jump) is not None:
                self.observer.event("choice" if jump is Jump.CHOICE else "kink", function)
            if function == "scaled_dot_product_attention":  # context parallelism replaces it
                self.observer.event("fused-attention", function)
                result = func(*args, **kwargs)  # which refuses bad arguments in its own words
                self.observer.note_attention(lambda: sdpa_arguments(*args, **kwargs))
                return result
        if call is not None:
            self.note_operands(call, named if func in SIGNATURES else {}, args)
        elif func is nn.functional.linear and name and name not in self.layer_names:
            # A bare call, such as an output head that is tied to the embedding.
            bare = self.begin(f"{name}.linear", "linear", None, named["input"], named["weight"])
            if bare is not None:
                self.note_operands(bare, named, ())
                result = func(*args, **kwargs)
                self.finish(bare, result)
                return result
        return func(*args, **kwargs)

    def note_operands(self, call: Call, named: dict[str, Any], args: Any) -> None:
        if "eps" in named:
            call.constants["eps"] = named["eps"]
        for role in ("weight", "bias"):
            own = getattr(call.module, role, None)
            used = named.get(role, own if any(arg is own for arg in args) else None)
            if (
                not isinstance(used, Tensor)
                or role in call.operands
                or not has_values(local_part(used))
            ):
                continue
            # A scaled bias, or a gathered weight, is a step of the layer and not its operand.
            if own is None or used is own or (role == "weight" and used.shape == own.shape):
                self.take(call, role, used)

    def take(self, call: Call, role: str, tensor: Tensor) -> None:
        call.operands[role] = tensor
        if call.module is not None and role in parameters_in(call.module):
            self.note_in_use(self.paths[id(call.module)], role, tensor)
        if tensor.requires_grad:
            call.edges[role] = edge_of(tensor)
        self.keep(call, role, tensor)

    def keep(self, call: Call, role: str, tensor: Tensor, like: Tensor | None = None) -> None:
        """`like` is the tensor whose gradient this is a part of."""
        key, layout = f"{call.name}/{role}", layout_of(tensor)
        value = local_copy(part_of(call, role, tensor))
        with unobserved():
            if like is not None:
                value = value.reshape(like.shape) if type(tensor) is Tensor else value
                value = value.to(like.dtype)
            if call.transposed and role.endswith("weight"):
                value = value.T.contiguous()
                layout = {"dim:0": "dim:1", "dim:1": "dim:0"}.get(layout or "", layout)
            elif call.width > 1:
                value = value.flatten(-call.width)
            if like is not None and key in self.tensors:
                value = self.tensors[key] + value
            elif role in ("weight", "bias", "input"):
                value = self.shared_copy(call.name.partition("#")[0], role, value)
        self.tensors[key] = value
        layout = layout or declared_layout(call.module, role)
        if layout:
            self.layouts[key] = layout

    def shared_copy(self, layer: str, role: str, value: Tensor) -> Tensor:
        """A layer's calls share its weight, and neighbouring layers often share an input."""
        key = ("" if role == "input" else layer, role)
        last = self.last_copies.get(key)
        if last is not None and last.dtype == value.dtype and torch.equal(last, value):
            return last
        self.last_copies[key] = value
        return value

    def finish(self, call: Call, output: Tensor) -> None:
        if call.kind == "linear" and "weight" not in call.operands:
            self.unseen.append(call.name)
            return
        if call.is_sampled and not has_own_rows(call, output):
            self.tensors = {
                k: v for k, v in self.tensors.items() if not k.startswith(f"{call.name}/")
            }
            return
        self.keep(call, "output", output)
        self.note_feature_shards(call)
        self.layers.append({"name": call.name, "kind": call.kind, **call.constants})
        if output.grad_fn is not None and not call.is_sampled:
            self.watch_gradients(call, output)

    def note_feature_shards(self, call: Call) -> None:
        """A DTensor weight's full shape shows whether plain activations are shards."""
        weight = call.operands.get("weight")
        if call.kind != "linear" or weight is None or not layout_of(weight) or call.transposed:
            return
        for role, features in zip(("output", "input"), weight.shape, strict=True):
            if self.tensors[f"{call.name}/{role}"].shape[-1] != features:
                self.layouts |= {f"{call.name}/{each}": "dim:-1" for each in (role, f"grad_{role}")}

    def watch_gradients(self, call: Call, output: Tensor) -> None:
        # Only shapes and dtypes are kept, so that the activations can be freed.
        with unobserved():
            likes = {
                role: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
                for role, tensor in (call.operands | {"output": output}).items()
            }

        def see(role: str, gradient: Tensor | None) -> None:
            if gradient is not None and has_values(local_part(gradient)):
                self.keep(call, f"grad_{role}", gradient, likes[role])

        hook_output(output, partial(see, "output"), self.cleanup)
        roles = {edge: role for role, edge in call.edges.items() if role in call.operands}
        hook_operands([output], roles, call.first_node, see, self.cleanup)
        for role in ("weight", "bias"):
            parameter = call.operands.get(role)
            is_vector = parameter is not None and parameter.is_leaf and parameter.dim() == 1
            if parameter is not None and is_vector and role in call.edges:
                self.watch_final_gradient(call, role, parameter)
        call.operands.clear()
        call.edges.clear()

    def watch_final_gradient(self, call: Call, role: str, parameter: Tensor) -> None:
        """With tokens split, a replicated parameter's gradient is summed only after backward."""
        if parameter.grad is not None:
            return
        self.vectors.append((call.name, role, parameter))
        if id(parameter) not in self.leaf_gradients:
            arrived = self.leaf_gradients[id(parameter)] = []
            hook = parameter.register_hook(lambda grad: arrived.append(local_copy(grad)))  # type: ignore[no-untyped-call]
            self.cleanup.callback(hook.remove)

    def settle_gradients(self) -> None:
        for layer, role, parameter in self.vectors:
            own, arrived = (
                self.tensors.get(f"{layer}/grad_{role}"),
                self.leaf_gradients[id(parameter)],
            )
            with unobserved():
                only_use = (
                    own is not None
                    and len(arrived) == 1
                    and torch.equal(arrived[0], own.to(arrived[0].dtype))
                )
            if only_use and parameter.grad is not None and has_values(local_part(parameter.grad)):
                self.keep(Call(layer, "", None), f"settled_{role}", parameter.grad)
        self.vectors.clear()

    def keep_gradients(self, prefix: str) -> None:
        """Those of every parameter, before or after clipping."""
        seen: set[int] = set()
        for path, module in self.names.modules:
            for name, parameter in module.named_parameters(recurse=False):
                if parameter.grad is not None and id(parameter) not in seen:
                    seen.add(id(parameter))
                    role = f"{prefix}.{dotted(path, name)}"
                    self.keep(Call("clip", "clip", None), role, parameter.grad)

    def clip(self, clip_gradients: Callable[[], Any], max_norm: float, norm_type: float) -> Any:
        if self.observer.step > 0:
            return clip_gradients()
        self.settle_gradients()
        self.keep_gradients("grad")
        total = clip_gradients()
        self.keep_gradients("clipped")
        # A DTensor norm may still be each rank's part of it.
        if total is not None and all(p.is_replicate() for p in getattr(total, "placements", ())):
            self.keep(Call("clip", "clip", None), "total_norm", torch.as_tensor(total))
        self.layers.append(
            {"name": "clip", "kind": "clip", "max_norm": max_norm, "norm_type": f"{norm_type:g}"}
        )
        return total

    def forget_gradients(self) -> None:
        self.vectors.clear()
        self.tensors = {k: v for k, v in self.tensors.items() if not re.search(r"/grad_\w+$", k)}

    def contents(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        self.settle_gradients()
        sampled = SAMPLED_NOTE.format(WHOLE_BYTES >> 20)
        manifest = {
            "layers": self.layers,
            "layouts": {key: layout for key, layout in self.layouts.items() if key in self.tensors},
            "notes": self.notes
            + [GATED_NOTE] * bool(self.skipped)
            + [sampled] * bool(self.left_out),
            "left_out": self.left_out,
            "unseen": self.unseen,
            "skipped": sorted(self.skipped),
        }
        return manifest, self.tensors
