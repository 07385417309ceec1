"""`shardiff verify` puts this file first on PYTHONPATH, so every Python below it runs it.

It does nothing until a process imports torch. Any version of Python must be able to read it.
"""

from __future__ import annotations

import os
import random
import sys
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec

TYPE_CHECKING = False  # importing typing would slow every process down
if TYPE_CHECKING:
    from typing import Any

FIRST_ENVIRONMENT, FIRST_FOLDER = dict(os.environ), os.getcwd()
# A generator that still has this state has not been seeded.
FIRST_STATES: dict[str, Any] = {"random": random.getstate()}


def after_torch(_module: Any) -> None:
    import_module("shardiff_capture")  # the package, which lies beside this file
    if os.environ.get("SHARDIFF_VERIFY"):
        import_module("shardiff.launch.startup").arm(FIRST_ENVIRONMENT, FIRST_FOLDER, FIRST_STATES)


def after_numpy(module: Any) -> None:
    FIRST_STATES["numpy"] = module.get_state()[1].tobytes()


class AfterImport:
    def __init__(self) -> None:
        self.waiting = {"torch": after_torch, "numpy.random": after_numpy}
        self.is_searching = False

    def find_spec(self, name: str, _path: Any = None, _target: Any = None) -> Any:
        if name not in self.waiting or self.is_searching:
            return None
        self.is_searching = True
        try:
            spec: Any = find_spec(name)
        finally:
            self.is_searching = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_tell(module: Any) -> None:
                execute(module)
                if module.__name__ == name and name in self.waiting:
                    self.waiting.pop(name)(module)

            spec.loader.exec_module = execute_and_tell
        return spec


def run_the_hidden_one() -> None:
    here = os.path.dirname(__file__)
    spec = PathFinder.find_spec("sitecustomize", [path for path in sys.path if path != here])
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = module = module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, AfterImport())
    run_the_hidden_one()
