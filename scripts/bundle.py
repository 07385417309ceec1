"""Writes the package as one file, which is what `shardiff capture-script` prints.

bundle.py PACKAGE OUTPUT DEPFILE
"""

import sys
from pathlib import Path

HEAD = '''"""The shardiff package in one file. It needs torch and safetensors.

    from shardiff_capture import capture

    with capture(model, "runs/sharded"):
        model(batch).sum().backward()

Do the same for the unsharded model, then run `shardiff check runs/full runs/sharded`.
"""

import linecache
import sys
from importlib.util import spec_from_loader

SOURCES = {}
'''
TAIL = '''

class Importer:
    """Serves the modules above, ahead of any shardiff that is installed."""

    def path_of(self, name):
        stem = name.replace(".", "/")
        return next((p for p in (f"{stem}.py", f"{stem}/__init__.py") if p in SOURCES), None)

    def find_spec(self, name, _path=None, _target=None):
        path = self.path_of(name)
        return path and spec_from_loader(name, self, is_package=path.endswith("__init__.py"))

    def create_module(self, _spec):
        return None

    def exec_module(self, module):
        path = self.path_of(module.__name__)
        module.__file__ = file = f"{__file__}/{path}"
        linecache.cache[file] = (0, None, SOURCES[path].splitlines(True), file)
        exec(compile(SOURCES[path], file, "exec"), vars(module))


if "shardiff" not in sys.modules:
    sys.meta_path.insert(0, Importer())

import shardiff

__all__ = shardiff.__all__


def __getattr__(name):
    """The recorder takes seconds to import, so that waits until it is asked for."""
    if name not in __all__:
        raise AttributeError(name)
    return getattr(shardiff, name)
'''


def main() -> None:
    package, output, depfile = map(Path, sys.argv[1:])
    paths = sorted(package.rglob("*.py"))
    parts = [HEAD]
    for path in paths:
        text = path.read_text(encoding="utf-8")
        if "'''" in text:
            sys.exit(f"{path} has three single quotes in a row, which would end its string")
        parts.append(f"\nSOURCES[{str(path.relative_to(package.parent))!r}] = r'''{text}'''\n")
    output.write_text("".join([*parts, TAIL]), encoding="utf-8")
    # A folder's time changes when a module is added to it.
    needs = {*paths, *(path.parent for path in paths)}
    listed = " ".join(str(path).replace(" ", "\\ ") for path in sorted(needs))
    depfile.write_text(f"{output}: {listed}\n", encoding="utf-8")


if __name__ == "__main__":
    main()
