"""Writes a module with the package's modules that it imports in front, as one file.

bundle.py MODULE OUTPUT DEPFILE
"""

import ast
import sys
from pathlib import Path

FUTURE = "from __future__ import annotations"


def add_module(path: Path, root: Path, bodies: dict[Path, str]) -> None:
    """Adds a module's text after that of the modules that it needs."""
    lines = path.read_text(encoding="utf-8").splitlines(keepends=True)
    for node in ast.parse("".join(lines)).body:
        source = (node.module or "") if isinstance(node, ast.ImportFrom) else ""
        if source.startswith("shardiff."):
            needed = root / f"{source.replace('.', '/')}.py"
            if needed not in bodies:
                add_module(needed, root, bodies)
        if source.startswith(("shardiff.", "__future__")):
            span = range(node.lineno - 1, node.end_lineno or node.lineno)
            lines[span.start : span.stop] = [""] * len(span)
    bodies[path] = "".join(lines)


def main() -> None:
    front, output, depfile = map(Path, sys.argv[1:])
    bodies: dict[Path, str] = {}
    add_module(front, front.parent, bodies)
    _, docstring, bodies[front] = bodies[front].split('"""', 2)
    parts = [f'"""{docstring}"""', FUTURE, *(body.strip() + "\n" for body in bodies.values())]
    output.write_text("\n\n".join(parts), encoding="utf-8")
    needs = " ".join(str(path).replace(" ", "\\ ") for path in bodies)
    depfile.write_text(f"{output}: {needs}\n", encoding="utf-8")


if __name__ == "__main__":
    main()
