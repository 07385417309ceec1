"""A driver for which Triton really compiles, for sm_90. The interpreter stands in for the GPU."""

from contextlib import nullcontext
from types import SimpleNamespace

from shardiff.shadow.triton.widening import wide_types
from triton.backends.compiler import GPUTarget
from triton.runtime.interpreter import InterpretedFunction

LAUNCHES = []  # each one's kernel, types and metadata
SHARED_MEMORY = 232448  # an H100's


class Launcher:
    def __init__(self, source, metadata):
        self.source, self.metadata = source, metadata

    def __call__(self, x, y, z, _stream, _function, _packed, _launch, _enter, _exit, *arguments):
        types = set(map(str, self.source.signature.values()))
        LAUNCHES.append((self.source.name, types, self.metadata))
        if "compile_only" not in self.source.name:
            with wide_types() if "*fp64" in types else nullcontext():
                InterpretedFunction(self.source.fn.fn).run(*arguments, grid=(x, y, z), warmup=False)


class Driver:
    launcher_cls = Launcher
    utils = SimpleNamespace(
        get_device_properties=lambda _device: {"max_shared_mem": SHARED_MEMORY},
        load_binary=lambda *_: (object(), object(), 0, 0, 1024),
        unload_module=lambda _module: None,
    )

    def get_current_device(self):
        return 0

    def get_current_stream(self, _device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)
