"""Training steps in DeepSpeed, megatron-core and Accelerate: tests/torch/frameworks."""

import subprocess
import unittest

from captured_jobs import CapturedJobs
from harness import TORCH_PYTHON, main, make_captures, needs_torch

PACKAGES = ["deepspeed", "megatron", "accelerate"]
FIND = f"import importlib.util as u; assert all(map(u.find_spec, {PACKAGES}))"
ARE_MISSING = subprocess.run([TORCH_PYTHON, "-c", FIND], capture_output=True).returncode


@needs_torch()
@unittest.skipIf(ARE_MISSING, "DeepSpeed, megatron-core or Accelerate is missing: see .ci/run")
class Frameworks(CapturedJobs):
    @classmethod
    def setUpClass(cls):
        cls.root = make_captures(cls, "run_jobs.py", "--jobs", "frameworks")

    def test_every_case_gets_its_verdict_place_and_cause(self):
        self.assert_every_answer(30)


if __name__ == "__main__":
    main()
