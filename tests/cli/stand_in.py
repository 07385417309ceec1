"""Puts tests/stand_in in the place of NVIDIA's libraries."""

import os
import unittest

from harness import Case

STAND_IN = os.environ.get("SHARDIFF_STAND_IN")
LIBRARIES = ["libcuda.so.1", "libcublasLt.so.13", "libcublas.so.13", "libnccl.so.2"]
# The stand-in's heuristic splits k for the shard of this shape, and not for the whole.
SHAPE = "--tokens 16 --in 200 --out 64 --ranks 2"


@unittest.skipUnless(STAND_IN, "this build has no CUDA backend")
class StandIn(Case):
    def setUp(self):
        super().setUp()
        self.plain_env = dict(self.env)
        (self.dir / "lib").mkdir()
        for name in LIBRARIES:
            (self.dir / "lib" / name).symlink_to(STAND_IN)
        self.env["LD_LIBRARY_PATH"] = str(self.dir / "lib")

    def move_libraries_into_wheels(self):
        """Leaves only the driver on the search path, and returns a Python that loads the rest."""
        (self.dir / "own").mkdir()
        for name in LIBRARIES[1:]:
            (self.dir / "lib" / name).rename(self.dir / "own" / name)
        python = self.dir / "python"
        python.write_text(f"#!/bin/sh\necho asked >>{self.dir}/asked\nls -d {self.dir}/own/*\n")
        python.chmod(0o755)
        return python
