"""megatron-core's DistributedDataParallel and its distributed optimizer."""

from __future__ import annotations

from torch import Tensor, nn

# Megatron describes some thirty groups. The others are products of these.
MEGATRON_AXES = {
    "TENSOR_MODEL_PARALLEL_GROUP": "tp",
    "PIPELINE_MODEL_PARALLEL_GROUP": "pp",
    "DATA_PARALLEL_GROUP": "dp",
    "CONTEXT_PARALLEL_GROUP": "cp",
    "EXPERT_MODEL_PARALLEL_GROUP": "ep",
}


def axis_name(description: str) -> str | None:
    return MEGATRON_AXES.get(description) if "_GROUP" in description else description


def sections_of(parameter: Tensor) -> int | None:
    """How many parts of a fused weight are each cut among the ranks. None if it does not say."""
    is_cut = getattr(parameter, "tensor_model_parallel", False)
    return int(getattr(parameter, "partition_stride", 1)) if is_cut else None


def main_gradient(parameter: Tensor) -> Tensor | None:
    """Gradients are added up in a buffer of its own, and .grad is freed."""
    gradient: Tensor | None = getattr(parameter, "main_grad", None)
    return gradient


def given_gradient(parameter: Tensor) -> Tensor | None:
    """What an optimizer steps by. The precision-aware one has it in another dtype, beside .grad."""
    gradient: Tensor | None = getattr(parameter, "decoupled_grad", None)
    return parameter.grad if gradient is None else gradient


def has_scattered_gradient(parameter: Tensor) -> bool:
    """With the distributed optimizer, only this rank's part of main_grad is reduced.

    Which part is known once the optimizer steps. Only then are parameters views of one buffer.
    """
    return (
        main_gradient(parameter) is not None
        and type(parameter.data) is Tensor
        and parameter.untyped_storage().nbytes() > parameter.nbytes
    )


def gathers_late(module: nn.Module) -> bool:
    """With overlap_param_gather, other ranks' updates arrive only in the next forward pass."""
    hooks = module._forward_pre_hooks.values()
    return any(
        "DistributedDataParallel._make_forward_pre_hook" in getattr(hook, "__qualname__", "")
        for hook in hooks
    )
