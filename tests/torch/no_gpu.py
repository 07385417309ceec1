"""Runs code that asks for CUDA devices and streams on the CPU instead."""

import contextlib
import importlib.abc
import importlib.machinery
import sys
from pathlib import Path
from unittest.mock import MagicMock

import torch
from torch.overrides import TorchFunctionMode


class SkipTritonKernels(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """A package's modules that cannot be imported without Triton become empty stand-ins."""

    def __init__(self, package):
        self.package = package

    def find_spec(self, name, path, _target=None):
        if not name.startswith(self.package + "."):
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        source = Path(spec.origin).read_text() if spec and spec.origin else ""
        return importlib.machinery.ModuleSpec(name, self) if "\nimport triton" in source else None

    def create_module(self, _spec):
        return MagicMock()

    def exec_module(self, _module):
        pass


def skip_triton_kernels(package):
    sys.meta_path.insert(0, SkipTritonKernels(package))


class CudaIsTheCpu(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if "cuda" in str(kwargs.get("device")):
            kwargs["device"] = "cpu"
        if func is torch.Tensor.cuda:
            return args[0]
        result = func(*args, **kwargs)
        is_type_name = func is torch.Tensor.type and isinstance(result, str)
        return result.replace("torch.", "torch.cuda.") if is_type_name else result


@contextlib.contextmanager
def cuda_on_the_cpu():
    """For a process of its own, since it does not put torch.cuda back."""
    torch._dynamo.config.disable = True
    torch.cuda.current_device = lambda: torch.device("cpu")
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.cuda.stream = lambda _stream: contextlib.nullcontext()
    for name in ("Stream", "Event", "current_stream", "default_stream", "synchronize"):
        setattr(torch.cuda, name, lambda *_args, **_options: MagicMock())
    with CudaIsTheCpu():
        yield
