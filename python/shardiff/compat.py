"""All that shardiff uses of PyTorch's private interfaces, which any version may change.

frameworks/ has those of FSDP and DTensor. CI runs this with the oldest and the newest PyTorch.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.utils.checkpoint
from torch import Tensor, nn
from torch._C import DispatchKey, DispatchKeySet, Future
from torch._C._distributed_c10d import FileStore, PrefixStore, Store
from torch._ops import HigherOrderOperator
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.overrides import TorchFunctionMode
from torch.utils._device import _device_constructors as list_device_constructors
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves, tree_map

__all__ = [
    "AsyncCollectiveTensor",
    "FileStore",
    "Future",
    "HigherOrderOperator",
    "PrefixStore",
    "Store",
    "TorchDispatchMode",
    "list_device_constructors",
    "tree_leaves",
    "tree_map",
]

# ---- Modes and operators

without_function_modes = torch._C.DisableTorchFunction


@contextmanager
def unobserved() -> Iterator[None]:
    """For the capture's own arithmetic, which no mode and no autograd graph may see."""
    with without_function_modes(), torch._C._DisableTorchDispatch(), torch.no_grad():
        yield


def is_mode_on(mode: TorchDispatchMode) -> bool:
    """In this thread."""
    return mode in _get_current_dispatch_mode_stack()


def is_innermost_mode(mode: TorchDispatchMode) -> bool:
    return _get_current_dispatch_mode_stack()[-1:] == [mode]


def is_mode_enabled() -> bool:
    """False inside unobserved(), and so for the capture's own arithmetic."""
    return not torch._C._dispatch_tls_is_dispatch_key_excluded(DispatchKey.Python)


push_mode = torch._C._push_on_torch_dispatch_stack


@contextmanager
def mode_until_any_thread_leaves(mode: TorchDispatchMode | TorchFunctionMode) -> Iterator[None]:
    """`with mode` must end in the thread that began it."""
    thread = threading.current_thread()
    with mode:
        try:
            yield
        finally:
            if threading.current_thread() is not thread:
                if isinstance(mode, TorchFunctionMode):
                    torch._C._push_on_torch_function_stack(mode)
                elif not is_innermost_mode(mode):
                    push_mode(mode)


@contextmanager
def mode_in_this_thread(mode: TorchDispatchMode) -> Iterator[None]:
    """`with mode` would also change flags that all threads share."""
    push_mode(mode)
    try:
        yield
    finally:
        torch._C._pop_torch_dispatch_stack(None)


def in_fake_mode() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def schema_of(func: Any) -> Any:
    return func._schema


def qualified_name(operator: Any) -> Any:
    """Of an entry of torch.ops or a custom_op. Anything else is returned as it is."""
    if hasattr(operator, "_overloadname"):
        return operator._schema.name
    return getattr(operator, "_qualified_op_name", getattr(operator, "_qualname", operator))


def is_only_composite(func: Any) -> bool:
    """Whether the operator has no kernel of its own, and is made of others."""
    own = (DispatchKey.CPU, DispatchKey.CUDA, DispatchKey.CompositeExplicitAutograd)
    has_kernel = func.has_kernel_for_dispatch_key
    return has_kernel(DispatchKey.CompositeImplicitAutograd) and not any(map(has_kernel, own))


def call_composite(func: Any, args: Any, kwargs: Any) -> Any:
    return func._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def call_kernel(func: Any, device_type: str, args: Any, kwargs: Any) -> Any:
    """Goes past the modes, so that they see only the operators inside."""
    keys = DispatchKeySet(getattr(DispatchKey, torch._C._dispatch_key_for_device(device_type)))
    return func.redispatch(keys, *args, **kwargs)


# ---- Autograd

ENGINE_FUNCTION = "_engine_run_backward"  # the last Python frame before a backward pass
running_autograd_node = torch._C._current_autograd_node
# Each thread numbers the autograd nodes that it makes.
next_autograd_number = torch._C._autograd._get_sequence_nr


def autograd_number(node: Any) -> int:
    return int(node._sequence_nr())


def on_function_apply(call: Callable[..., Any]) -> AbstractContextManager[object]:
    """`call` gets the autograd.Function, what runs it, and the arguments.

    A program may have bound `apply` long before, but that goes on to this base class.
    """
    base: Any = torch.autograd.function._SingleLevelFunction

    def apply(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return call(function, super(base, function).apply, *args, **kwargs)

    return patch.object(base, "apply", classmethod(apply))


@contextmanager
def on_recomputation(context: Callable[[], AbstractContextManager[object]]) -> Iterator[None]:
    """Enters it while activation checkpointing runs a forward pass again."""
    original = torch.utils.checkpoint._recomputation_hook

    @contextmanager
    def hook(*args: Any) -> Iterator[None]:
        with context(), original(*args):
            yield

    with patch.object(torch.utils.checkpoint, "_recomputation_hook", hook):
        yield


def in_backward() -> bool:
    return torch._C._current_graph_task_id() >= 0


def in_foreign_thread() -> bool:
    """One that C++ started, as Gloo does for its own copies. Autograd's does not count."""
    return isinstance(threading.current_thread(), threading._DummyThread) and not in_backward()


# ---- Tensors

negated_view = torch._neg_view
# PyTorch 2.6 has it only if it was built with CUDA.
storage_references = getattr(torch._C, "_storage_Use_Count", lambda _: 0)
is_functorch_wrapper = torch._C._functorch.is_functorch_wrapped_tensor


def storage_key(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def write_count(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def is_only_tensor_on_its_storage(tensor: Tensor) -> bool:
    """The storage's own Python object counts as a use too."""
    return bool(torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) <= 2)


def base_of(view: Tensor) -> Tensor | None:
    return view._base


def is_placeholder(tensor: Tensor) -> bool:
    """It looks like a plain tensor, but has no memory that could be read."""
    return bool(tensor._is_zerotensor() or torch._is_functional_tensor(tensor))


# ---- Modules. The public iterators leave out a child or a parameter that has two names.

FUNCTIONS_OF_NN: Any = vars(torch)["_VF"]  # where nn.functional finds dropout and the LSTM
MODULE_CALL = "_call_impl"  # the method that runs a module's hooks and its forward()


def children_of(module: nn.Module) -> dict[str, nn.Module | None]:
    return module._modules


def parameters_in(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def buffers_in(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def is_initialised(module: nn.Module) -> bool:
    return "_modules" in vars(module)


# ---- Compiled code

# These use Dynamo themselves, only to trace, which does not count.
ONLY_TRACING = ("torch.nn.attention", "torch._higher_order_ops")


def is_compiled(module: nn.Module) -> bool:
    return "_orig_mod" in module._modules or module._compiled_call_impl is not None


@contextmanager
def on_eager_call(see: Callable[[], object]) -> Iterator[None]:
    """Of compiled code that the stance makes run eagerly."""
    from torch._dynamo import config, eval_frame

    original = eval_frame._callback_from_stance

    def callback_from_stance(callback: Any) -> Any:
        caller = str(sys._getframe(2).f_globals.get("__name__"))
        only_traces = caller.startswith(ONLY_TRACING)
        used = original(callback)
        if used is None and callback not in (None, False) and not (config.disable or only_traces):
            see()
        return used

    with patch.object(eval_frame, "_callback_from_stance", callback_from_stance):
        yield


def on_compile(wrap: Callable[[Any, Any], Any]) -> AbstractContextManager[object]:
    """`wrap` is given each function or module that is compiled from now on, and what runs it."""
    from torch._dynamo import config, eval_frame

    original = eval_frame.OptimizeContext.__call__

    def compile_function(context: Any, function: Any) -> Any:
        compiled = original(context, function)
        callers = (str(sys._getframe(depth).f_globals.get("__name__")) for depth in (1, 2))
        only_traces = any(caller.startswith(ONLY_TRACING) for caller in callers)
        # For a module or a class, it has called this again for the method.
        if config.disable or only_traces or isinstance(compiled, (nn.Module, type)):
            return compiled
        return wrap(function, compiled)

    return patch.object(eval_frame.OptimizeContext, "__call__", compile_function)


def never_compile(function: Callable[..., Any]) -> None:
    """What it calls is compiled as before."""
    torch._dynamo.eval_frame.skip_code(function.__code__)


def is_tracing() -> bool:
    return torch._guards.CompileContext.try_get() is not None or in_fake_mode()


def draw_as_eager_code_does() -> AbstractContextManager[object]:
    """Inductor has a generator of its own."""
    from torch._inductor import config

    return patch.object(config, "fallback_random", True)


def without_graph_cache() -> AbstractContextManager[object]:
    """Its keys name dropout, so the user's own runs would find graphs there that have none."""
    from torch._functorch import config

    return patch.object(config, "enable_autograd_cache", False)


# ---- Data loaders

LoaderIterator = torch.utils.data.dataloader._BaseDataLoaderIter
LOADER_COLLATE = "_collate_fn"  # of an iterator, which hands it to its workers after __init__

# ---- Process groups

BEGIN_COALESCING, END_COALESCING = "_start_coalescing", "_end_coalescing"


def default_store() -> Store:
    return dist.distributed_c10d._get_default_store()


def process_groups() -> list[dist.ProcessGroup]:
    return list(dist.distributed_c10d._world.pg_map)


def reduction_of(boxed: Any) -> str | None:
    """Such as SUM, of the ReduceOp that an operator is given. PyTorch 2.6 does not tell."""
    return dist.ReduceOp.RedOpType(boxed.op()).name if hasattr(boxed, "op") else None


def source_rank(work: dist.Work) -> int:
    """In its group, of a receive from anyone."""
    return work._source_rank()
