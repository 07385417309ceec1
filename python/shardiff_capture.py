"""Save each layer's operands and results from a PyTorch model, for `shardiff check`.

    from shardiff_capture import capture

    with capture(model, "captures/sharded"):
        model(batch).sum().backward()

Do the same for the unsharded model, then run `shardiff check captures/full captures/sharded`.
Capturing only reads: it adds nothing to the autograd graph, and does no communication.
Needs torch and safetensors.
"""

from __future__ import annotations

import json
import math
import os
import re
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

FORMAT = 1
ATTENTION_NOTE = (
    "The projections inside nn.MultiheadAttention were not captured, and PyTorch does not take "
    "its fused inference path while a capture is running."
)
GATED_NOTE = "Norms that also take a gate or a residual have no reference, and were not captured."
Edge = tuple[Any, int]  # an autograd node, and which of its inputs

# How many captures this process has begun in each folder. Ranks that agree are in one capture.
CAPTURES_BEGUN: Counter[Path] = Counter()

# The leading arguments of the functions that show which operands a layer really used.
SIGNATURES: dict[Callable[..., Any], tuple[str, ...]] = {
    nn.functional.linear: ("input", "weight", "bias"),
    torch.addmm: ("bias", "input", "weight"),
    nn.functional.layer_norm: ("input", "normalized_shape", "weight", "bias", "eps"),
}


def layer_kind(module: nn.Module) -> str | None:
    """Recognises layers by their class names, since most libraries define their own."""
    names = [cls.__name__.lower() for cls in type(module).__mro__]
    if any(layer_kind(child) for child in module.children()):
        return None  # a wrapper, such as a LoRA layer: its parts are captured
    weight = getattr(module, "weight", None)
    if isinstance(weight, nn.parameter.UninitializedParameter):
        return None  # a lazy layer that has not run yet
    if any("rmsnorm" in name or name == "t5layernorm" for name in names):
        return "rmsnorm"
    if any("layernorm" in name and "linear" not in name and "mlp" not in name for name in names):
        return "layernorm"
    is_linear = any("linear" in name or name == "conv1d" for name in names)
    is_matrix = isinstance(weight, Tensor) and weight.dim() == 2 and weight.is_floating_point()
    return "linear" if is_linear and is_matrix and "layernorm" not in names[0] else None


def first_tensor(value: Any) -> Tensor | None:
    items = value if isinstance(value, (tuple, list)) else [value]
    return next((item for item in items if isinstance(item, Tensor)), None)


def has_second_input(arguments: list[Any]) -> bool:
    inputs = [a for a in arguments if isinstance(a, Tensor) and a.is_floating_point()]
    return any(other.shape == inputs[0].shape for other in inputs[1:])


def layout_of(tensor: Tensor) -> str | None:
    """A DTensor's placement as a shardiff layout. Plain tensors leave it to their shapes."""
    split = [p for p in getattr(tensor, "placements", ()) if not p.is_replicate()]
    if len(split) != 1:
        return None
    if split[0].is_partial():
        return "partial" if getattr(split[0], "reduce_op", "sum") == "sum" else None
    return f"dim:{split[0].dim}"


def local_copy(tensor: Tensor) -> Tensor:
    local: Tensor = getattr(tensor, "_local_tensor", tensor)
    if hasattr(local, "trigger_wait"):  # the result of a collective that is still running
        local = local.trigger_wait()
    return local.detach().to("cpu", copy=True).contiguous()


def is_readable(gradient: Tensor) -> bool:
    """False for a sparse gradient, and for one whose memory an offloading library has freed."""
    local: Tensor = getattr(gradient, "_local_tensor", gradient)
    local = getattr(local, "elem", local)  # inside the result of a collective
    return local.layout == torch.strided and local.untyped_storage().nbytes() >= local.nbytes


def has_finite_gradient(parameter: Tensor) -> bool:
    gradient = parameter.grad
    return (
        gradient is None or not is_readable(gradient) or bool(local_copy(gradient).isfinite().all())
    )


def edge_of(tensor: Tensor) -> Edge:
    return (tensor.grad_fn, tensor.output_nr) if tensor.grad_fn else (id(tensor), 0)


def norm_form(
    kind: str, x: Tensor, y: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[str, Tensor | None]:
    """The kind and the gain that give a norm's output, from some of its rows.

    A class's name does not say whether it subtracts the mean, or multiplies by 1 + weight.
    """
    width = x.shape[-1]
    fits = all(t is None or t.shape == (width,) for t in (weight, bias))
    if x.shape != y.shape or x.numel() == 0 or not fits:
        return kind, weight
    x, y = (t.reshape(-1, width) for t in (x, y))
    x, y = (t[:: -(-len(t) // 256)].double() for t in (x, y))
    y = y if bias is None else y - bias.double()

    def misfit(form: tuple[str, Tensor | None]) -> float:
        centred = x - x.mean(-1, keepdim=True) if form[0] == "layernorm" else x
        unit = centred * (centred.square().mean(-1, keepdim=True) + eps).rsqrt()
        return float((y - (unit if form[1] is None else unit * form[1].double())).square().nansum())

    def clearly_best(*forms: tuple[str, Tensor | None]) -> tuple[str, Tensor | None]:
        best = min(forms, key=misfit)
        return best if misfit(best) < misfit(forms[0]) / 4 else forms[0]

    other = "rmsnorm" if kind == "layernorm" else "layernorm"
    if weight is None:
        return clearly_best((kind, None), (other, None))
    # Some add the 1 in fp32, and some in the weight's own dtype.
    wide = weight.to(torch.promote_types(weight.dtype, torch.float32)) + 1
    own = (weight + 1).to(wide.dtype)
    one_plus = min(wide, own, key=lambda gain: min(misfit((k, gain)) for k in (kind, other)))
    return clearly_best(*((k, gain) for k in (kind, other) for gain in (weight, one_plus)))


def torch_settings() -> dict[str, str]:
    """The settings that change bits."""
    matmul = torch.backends.cuda.matmul
    settings: dict[str, Any] = {
        "torch": torch.__version__,
        "threads": torch.get_num_threads(),
        "cpu_capability": torch.backends.cpu.get_cpu_capability(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
    }
    # Asking for allow_tf32 raises once the newer fp32_precision has been set.
    precision = "fp32_precision" if hasattr(matmul, "fp32_precision") else "allow_tf32"
    reductions = [f"allow_{dtype}_reduced_precision_reduction" for dtype in ("fp16", "bf16")]
    for name in (precision, *reductions, "allow_fp16_accumulation"):
        settings[name] = getattr(matmul, name, None)
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        settings |= {"device": torch.cuda.get_device_name(), "cuda": torch.version.cuda}
    for name in ("CUBLAS_WORKSPACE_CONFIG", "NVIDIA_TF32_OVERRIDE", "NCCL_ALGO", "NCCL_PROTO"):
        settings[name] = os.environ.get(name)
    return {name: str(value) for name, value in settings.items() if value is not None}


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
    width: int = 1  # how many trailing dimensions a norm covers


class Capture(TorchFunctionMode):
    """Module hooks give each layer's activations, with any collectives inside it included.

    Weights are taken where a function is called with them, since an offloaded layer has its real
    weight only for that moment.
    """

    def __init__(self, model: nn.Module, only: Iterable[str], rename: Callable[[str], str]) -> None:
        super().__init__()
        self.model, self.only, self.rename = model, list(only), rename
        self.tensors: dict[str, Tensor] = {}
        self.layouts: dict[str, str] = {}
        self.layers: list[dict[str, Any]] = []
        self.notes: list[str] = []
        self.frozen: list[str] = []
        self.unseen: list[str] = []
        self.recomputed: set[str] = set()
        self.skipped: set[str] = set()
        self.reached: set[str] = set()  # the parameters that the backward pass came to
        self.watched: dict[tuple[str, int], Tensor] = {}
        self.layer_names: set[str] = set()
        self.calls: Counter[str] = Counter()
        self.running: list[tuple[str, Call | None]] = []
        # Each one-dimensional parameter, with its layer and role.
        self.vectors: list[tuple[str, str, Tensor]] = []
        self.leaf_gradients: dict[int, list[Tensor]] = {}
        self.parameters: list[tuple[Call, str, Tensor]] = []
        self.cleanup = ExitStack()

    def watch(self) -> None:
        for name, module in self.model.named_modules():
            label, kind = self.rename(name) or "model", layer_kind(module)
            if kind:
                self.layer_names.add(label)
            if isinstance(module, nn.MultiheadAttention) and ATTENTION_NOTE not in self.notes:
                self.notes.append(ATTENTION_NOTE)
            enter = partial(self.enter, label, kind)
            hooks = [
                module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True),
                module.register_forward_pre_hook(partial(self.watch_parameters, name)),
                module.register_forward_hook(self.leave, always_call=True),
            ]
            for hook in hooks:
                self.cleanup.callback(hook.remove)
        self.watch_parameters("", self.model)

    def watch_parameters(self, prefix: str, module: nn.Module, _args: Any = None) -> None:
        """Runs again before each forward, since FSDP puts other tensors in their place for it."""
        for name, parameter in module.named_parameters(prefix, remove_duplicate=False):
            known = (name, id(parameter)) in self.watched
            if not known and parameter.requires_grad and not nn.parameter.is_lazy(parameter):
                self.watched[name, id(parameter)] = parameter
                arrive = partial(lambda key, _grad: self.reached.add(key), name)
                self.cleanup.callback(parameter.register_hook(arrive).remove)  # type: ignore[no-untyped-call]

    def wants(self, name: str) -> bool:
        return not self.only or any(fnmatchcase(name, pattern) for pattern in self.only)

    def begin(
        self, name: str, kind: str, module: nn.Module | None, x: Tensor | None
    ) -> Call | None:
        if not self.wants(name) or x is None:
            return None
        # Activation checkpointing runs layers again during the backward pass.
        if torch._C._current_graph_task_id() >= 0:
            self.recomputed.add(name)
            return None
        self.calls[name] += 1
        call = Call(name if self.calls[name] == 1 else f"{name}#{self.calls[name]}", kind, module)
        call.width = len(getattr(module, "normalized_shape", None) or [0])
        call.transposed = type(module).__name__ == "Conv1D"
        if kind == "linear" and torch.is_autocast_enabled(x.device.type):
            call.constants["autocast"] = str(torch.get_autocast_dtype(x.device.type))
        self.take(call, "input", x)
        return call

    def enter(self, name: str, kind: str | None, module: nn.Module, args: Any, kwargs: Any) -> None:
        x = first_tensor([*args, *kwargs.values()])
        if kind in ("layernorm", "rmsnorm") and has_second_input([*args, *kwargs.values()]):
            kind = None
            self.skipped |= {name} if self.wants(name) else set()
        self.running.append((name, self.begin(name, kind, module, x) if kind else None))

    def leave(self, module: nn.Module, _args: Any, result: Any) -> None:
        call, output = self.running.pop()[1], first_tensor(result)
        if call is None or output is None:
            return
        for role in ("weight", "bias"):
            own = getattr(module, role, None)
            if isinstance(own, Tensor) and role not in call.operands and not own.is_meta:
                self.take(call, role, own)
        # Megatron returns the bias for its caller to add.
        if getattr(module, "skip_bias_add", False):
            call.operands.pop("bias", None)
            self.tensors.pop(f"{call.name}/bias", None)
        if call.kind != "linear":
            self.describe_norm(call, module, output)
        self.finish(call, output)

    def describe_norm(self, call: Call, module: nn.Module, output: Tensor) -> None:
        known = (getattr(module, name, None) for name in ("eps", "variance_epsilon", "epsilon"))
        default = torch.finfo(torch.promote_types(output.dtype, torch.float32)).eps
        call.constants.setdefault("eps", next((eps for eps in known if eps is not None), default))
        x, weight, bias = (
            self.tensors.get(f"{call.name}/{r}") for r in ("input", "weight", "bias")
        )
        assert x is not None
        # A norm with no gain may hold a single 1 in its place.
        if weight is not None and weight.dim() == 0:
            weight = weight.expand(x.shape[-1]).contiguous()
            call.operands.pop("weight")
        y = local_copy(output).flatten(-call.width)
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
        if call is not None:
            self.note_operands(call, named if func in SIGNATURES else {}, args)
        elif func is nn.functional.linear and name and name not in self.layer_names:
            # A bare call, such as an output head that is tied to the embedding.
            bare = self.begin(f"{name}.linear", "linear", None, named["input"])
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
            if not isinstance(used, Tensor) or used.is_meta or role in call.operands:
                continue
            # A scaled bias, or a gathered weight, is a step of the layer and not its operand.
            if own is None or used is own or (role == "weight" and used.shape == own.shape):
                self.take(call, role, used)

    def take(self, call: Call, role: str, tensor: Tensor) -> None:
        call.operands[role] = tensor
        if tensor.requires_grad:
            call.edges[role] = edge_of(tensor)
        elif role != "input":
            self.frozen.append(f"{call.name}/{role}")
        self.keep(call, role, tensor)

    def keep(self, call: Call, role: str, tensor: Tensor, add: bool = False) -> None:
        key, layout, value = f"{call.name}/{role}", layout_of(tensor), local_copy(tensor)
        if call.transposed and role.endswith("weight"):
            value = value.T.contiguous()
            layout = {"dim:0": "dim:1", "dim:1": "dim:0"}.get(layout or "", layout)
        elif call.width > 1:
            value = value.flatten(-call.width)
        self.tensors[key] = self.tensors[key] + value if add and key in self.tensors else value
        layout = layout or self.declared_layout(call, role)
        if layout:
            self.layouts[key] = layout

    def declared_layout(self, call: Call, role: str) -> str | None:
        """What a Megatron-style layer's class and attributes say about its tensors."""
        module, name = call.module, type(call.module).__name__.lower()
        subject = {"grad_output": "output"}.get(role, role.removeprefix("grad_"))
        if "column" in name:
            output = None if getattr(module, "gather_output", False) else "dim:-1"
            return {"weight": "dim:0", "bias": "dim:0", "output": output}.get(subject)
        if "row" in name and "linear" in name:
            split_input = "dim:-1" if getattr(module, "input_is_parallel", True) else None
            return {"weight": "dim:1", "input": split_input}.get(subject)
        return None

    def finish(self, call: Call, output: Tensor) -> None:
        if call.kind == "linear" and "weight" not in call.operands:
            self.unseen.append(call.name)
            return
        self.keep(call, "output", output)
        self.note_feature_shards(call)
        self.layers.append({"name": call.name, "kind": call.kind, **call.constants})
        if output.grad_fn is not None:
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
        """Hooks the nodes through which this call's gradients leave it.

        A hook on an operand itself would also see what its other uses contribute.
        """
        # An in-place activation bypasses the hooks of a view, but not those of its base.
        base, shape = output._base, output.shape
        if (
            base is None
            or base.grad_fn is None
            or base.numel() != output.numel()
            or not (base.is_contiguous() and output.is_contiguous())
        ):
            base = output
        hook = base.register_hook(
            lambda grad: self.note_gradient(
                call, "output", grad if grad is None else grad.reshape(shape)
            )
        )  # type: ignore[no-untyped-call]
        self.cleanup.callback(hook.remove)
        roles = {edge: role for role, edge in call.edges.items() if role in call.operands}
        pending = [output.grad_fn]
        seen: set[Any] = set()
        while pending:
            node: Any = pending.pop()
            exits = {}
            for slot, (target, position) in enumerate(node.next_functions):
                role = self.role_at(roles, target, position)
                if role:
                    exits[slot] = role
                elif target is not None and target not in seen and len(seen) < 256:
                    seen.add(target)
                    pending.append(target)
            if exits:
                self.cleanup.callback(
                    node.register_hook(partial(self.note_exits, call, exits)).remove
                )
        for role in ("weight", "bias"):
            parameter = call.operands.get(role)
            if parameter is None or not parameter.is_leaf or role not in call.edges:
                continue
            self.parameters.append((call, role, parameter))
            if parameter.dim() == 1:
                self.watch_final_gradient(call, role, parameter)

    @staticmethod
    def role_at(roles: dict[Edge, str], node: Any, position: int) -> str | None:
        if hasattr(node, "variable"):
            return roles.get((id(node.variable), 0))
        # Autocast shares one cast of a parameter among all its uses, so stop before that.
        if type(node).__name__ == "ToCopyBackward0" and hasattr(
            node.next_functions[0][0], "variable"
        ):
            role = roles.get((id(node.next_functions[0][0].variable), 0))
            if role in ("weight", "bias") and (node, position) not in roles:
                return role
        return roles.get((node, position))

    def note_gradient(self, call: Call, role: str, gradient: Tensor | None) -> None:
        if gradient is not None:
            dtype = call.operands[role].dtype if role in call.operands else gradient.dtype
            self.keep(call, f"grad_{role}", gradient.to(dtype), add=True)

    def note_exits(self, call: Call, exits: dict[int, str], gradients: Any, _incoming: Any) -> None:
        for slot, role in exits.items():
            self.note_gradient(call, role, gradients[slot])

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
            only_use = (
                own is not None
                and len(arrived) == 1
                and torch.equal(arrived[0], own.to(arrived[0].dtype))
            )
            if only_use and parameter.grad is not None:
                self.keep(Call(layer, "", None), f"settled_{role}", parameter.grad)
        self.vectors.clear()
        self.note_changed_gradients()

    def note_changed_gradients(self) -> None:
        """A layer is judged on the gradient that it computed, which .grad need not be."""
        uses = Counter(id(parameter) for _, _, parameter in self.parameters)
        changed = []
        for call, role, parameter in self.parameters:
            own = self.tensors.get(f"{call.name}/grad_{role}")
            final = parameter.grad
            if own is None or final is None or uses[id(parameter)] > 1 or not is_readable(final):
                continue
            own = own.T if call.transposed and role == "weight" else own
            if not torch.equal(
                *(t.flatten().float().nan_to_num() for t in (own, local_copy(final)))
            ):
                changed.append(f"{call.name}.{role}")
        self.parameters.clear()
        if changed:
            others = f" and {len(changed) - 1} more" if len(changed) > 1 else ""
            self.notes.append(
                f"The final .grad of {changed[0]}{others} is not what its layer computed. A hook, "
                "a reduction, a tied weight or an earlier step changed it, and that is not judged."
            )

    def clip(
        self, clip_gradients: Callable[[], Any], max_norm: float, norm_type: float = 2.0
    ) -> Any:
        """Calls your clipping code, which returns the total norm, and captures what it did."""
        if norm_type not in (1, 2, math.inf):
            raise ValueError(f"shardiff judges the 1, 2 and infinity norms, not {norm_type}")
        self.settle_gradients()
        call = Call("clip", "clip", None)
        named = [(self.rename(name), p) for name, p in self.model.named_parameters()]

        def keep_gradients(prefix: str) -> None:
            for name, parameter in named:
                if parameter.grad is not None:
                    self.keep(call, f"{prefix}.{name}", parameter.grad)

        keep_gradients("grad")
        total = clip_gradients()
        keep_gradients("clipped")
        # A DTensor norm may still be each rank's part of it.
        if total is not None and all(p.is_replicate() for p in getattr(total, "placements", ())):
            self.keep(call, "total_norm", torch.as_tensor(total))
        self.layers.append(
            {"name": "clip", "kind": "clip", "max_norm": max_norm, "norm_type": f"{norm_type:g}"}
        )
        return total

    def parameter_states(self) -> dict[str, str]:
        states = {}
        for name, parameter in self.model.named_parameters():
            module, _, role = name.rpartition(".")
            label = self.rename(module) or "model"
            if not self.wants(label) or parameter.is_meta:
                continue
            state = "trainable" if parameter.requires_grad else "frozen"
            if name in self.reached:
                state = "reached" if has_finite_gradient(parameter) else "non-finite"
            states[f"{label}.{role}"] = state
        return states

    def forget_gradients(self) -> None:
        self.vectors.clear()
        self.parameters.clear()
        self.tensors = {k: v for k, v in self.tensors.items() if not re.search(r"/grad_\w+$", k)}

    def save(self, path: Path, facts: dict[str, Any]) -> None:
        self.settle_gradients()
        manifest = {
            "format": FORMAT,
            **facts,
            "layers": self.layers,
            "layouts": {key: layout for key, layout in self.layouts.items() if key in self.tensors},
            "settings": torch_settings(),
            "notes": self.notes + [GATED_NOTE] * bool(self.skipped),
            "only": self.only,
            "parameters": self.parameter_states(),
            "frozen": self.frozen,
            "unseen": self.unseen,
            "skipped": sorted(self.skipped),
            "recomputed": sorted(self.recomputed),
        }
        draft = path.with_suffix(".part")
        try:
            save_file(self.tensors, draft, {"shardiff": json.dumps(manifest)})
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def process_start() -> float:
    """When this process began, in the seconds of time.time(). Only Linux says."""
    stat = Path("/proc/self/stat")
    if not stat.exists():
        return 0
    ticks = int(stat.read_text().rpartition(")")[2].split()[19])
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks / os.sysconf("SC_CLK_TCK")


def remove_earlier_files(folder: Path, rank: int, world: int) -> None:
    """Leaves nothing of an earlier run, even if some rank of this one never gets here.

    Another rank may have saved already. It cannot have done so before this process began, since
    the ranks have met since then, so a file that is older is stale.
    """
    began = process_start()
    for path in folder.glob("rank*.safetensors"):
        number = path.stem.removeprefix("rank")
        with suppress(FileNotFoundError):  # another rank was faster
            if number.isdigit() and (
                int(number) == rank or int(number) >= world or path.stat().st_mtime < began
            ):
                path.unlink()


def raised_in_backward(error: BaseException) -> bool:
    frames = traceback.walk_tb(error.__traceback__)
    return any(
        frame.f_globals.get("__name__", "").startswith("torch.autograd") for frame, _ in frames
    )


@contextmanager
def capture(
    model: nn.Module,
    folder: str | os.PathLike[str],
    only: str | Iterable[str] = (),
    *,
    sharded: bool = True,
    group: dist.ProcessGroup | None = None,
    rename: Callable[[str], str] = lambda name: name,
) -> Iterator[Capture]:
    """Captures the linear and norm layers that run in the `with`, into folder/rankN.safetensors.

    only: patterns of layer names, such as "layers.0.*". By default, every layer.
    sharded: False for an unsharded model in a distributed job. Rank 0 alone then writes it.
    group: the ranks that share the model. By default, all of them.
    rename: maps module names, where the two models spell them differently.

    An earlier capture in the folder is removed. If the code raises, what there is gets saved, and
    marked incomplete.
    """
    distributed = dist.is_available() and dist.is_initialized()
    rank = dist.get_rank(group) if distributed else 0
    world = dist.get_world_size(group) if distributed and sharded else 1
    path = Path(folder).resolve() / f"rank{rank}.safetensors"
    path.parent.mkdir(parents=True, exist_ok=True)
    writes = 0 <= rank < world
    if writes:
        remove_earlier_files(path.parent, rank, world)
    CAPTURES_BEGUN[path.parent] += 1
    facts: dict[str, Any] = {"world": world, "number": CAPTURES_BEGUN[path.parent]}
    recorder = Capture(model, [only] if isinstance(only, str) else only, rename)
    try:
        with recorder.cleanup, recorder:
            recorder.watch()
            yield recorder
    except BaseException as error:
        # A gradient may be half added up.
        if raised_in_backward(error):
            recorder.forget_gradients()
        # The user's error matters more than one in saving, which leaves no file to mislead.
        with suppress(Exception):
            if writes:
                recorder.save(path, facts | {"raised": type(error).__name__})
        raise
    if writes and not recorder.layers:
        raise RuntimeError("no layer was captured: check `only`, and run the model inside the with")
    if writes:
        recorder.save(path, facts)
