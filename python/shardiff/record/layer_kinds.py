"""Which modules are linear layers or norms, and how their tensors are laid out."""

from __future__ import annotations

from torch import Tensor, nn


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


def layout_of(tensor: Tensor) -> str | None:
    """A DTensor's placement as a shardiff layout. Plain tensors leave it to their shapes."""
    split = [p for p in getattr(tensor, "placements", ()) if not p.is_replicate()]
    if len(split) != 1:
        return None
    if split[0].is_partial():
        return "partial" if getattr(split[0], "reduce_op", "sum") == "sum" else None
    return f"dim:{split[0].dim}"


def declared_layout(module: nn.Module | None, role: str) -> str | None:
    """What a Megatron-style layer's class and attributes say about its tensors."""
    name = type(module).__name__.lower()
    subject = {"grad_output": "output"}.get(role, role.removeprefix("grad_"))
    if "column" in name:
        output = None if getattr(module, "gather_output", False) else "dim:-1"
        return {"weight": "dim:0", "bias": "dim:0", "output": output}.get(subject)
    if "row" in name and "linear" in name:
        split_input = "dim:-1" if getattr(module, "input_is_parallel", True) else None
        return {"weight": "dim:1", "input": split_input}.get(subject)
    return None
