"""The names under which modules and parameters are saved."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase

from torch import nn

from shardiff.compat import children_of

ROOT = "model"
WRAPPER_ATTRIBUTES = ("_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_orig_mod")
# These call the model that they wrap `module`.
WRAPPER_CLASSES = {"DataParallel", "DistributedDataParallel", "DeepSpeedEngine", "Float16Module"}


def wrapped_attribute(module: nn.Module) -> str | None:
    """The child that this module only wraps."""
    for name in WRAPPER_ATTRIBUTES:
        if name in children_of(module):
            return name
    is_wrapper = any(cls.__name__ in WRAPPER_CLASSES for cls in type(module).__mro__)
    return "module" if is_wrapper and "module" in children_of(module) else None


class Names:
    """Every module of a model under its name without wrappers. The root's name is empty."""

    def __init__(self, model: nn.Module, only: Iterable[str], rename: Callable[[str], str]) -> None:
        self.only, self.rename = list(only), rename
        self.modules: list[tuple[str, nn.Module]] = []  # a shared module is here under each name
        self.wrappers: list[tuple[str, nn.Module]] = []
        if wrapped_attribute(model) == "module":  # a pattern may spell that wrapper out
            self.only += [p.removeprefix("module.") for p in self.only if p.startswith("module.")]
        self.add("", model)

    def add(self, path: str, module: nn.Module) -> None:
        inner = wrapped_attribute(module)
        (self.wrappers if inner else self.modules).append((self.rename(path), module))
        for name, child in children_of(module).items():
            if child is not None:
                self.add(path if name == inner else dotted(path, name), child)

    def distinct_modules(self) -> list[tuple[str, nn.Module]]:
        first: dict[int, tuple[str, nn.Module]] = {}
        for name, module in self.modules:
            first.setdefault(id(module), (name, module))
        return list(first.values())

    def wants(self, name: str) -> bool:
        return not self.only or any(fnmatchcase(name or ROOT, pattern) for pattern in self.only)


def dotted(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix and name else prefix or name
