"""Larger data that is kept outside the repository: in SHARDIFF_SHARED, or beside it in shared/."""

import os
import subprocess
import sys
import unittest
from pathlib import Path

from harness import ROOT, SHARDIFF, Case, main

SHARED = Path(os.environ.get("SHARDIFF_SHARED", ROOT.parent / "shared"))


@unittest.skipUnless((SHARED / "cases").is_dir(), "the shared data folder is not there")
class Shared(Case):
    def test_pytorchs_cases_and_files_get_their_verdicts_and_causes(self):
        for folder in ("cases", "files"):
            command = [
                sys.executable,
                SHARED / "tools" / "score_cases.py",
                SHARDIFF,
                SHARED / folder,
            ]
            done = subprocess.run(command, capture_output=True, text=True)
            self.assertEqual(done.returncode, 0, done.stdout + done.stderr)

    def test_the_simulator_matches_captured_dot_products(self):
        report = self.report("doctor --vectors", SHARED / "tensor-core-vectors")
        self.assertEqual(report["vectors"], {"files": 48, "cases": 48000, "matched": 48000})

    def test_the_sample_log_is_read(self):
        gemms = self.report("algos --log", SHARED / "notes" / "cublaslt-sample.log")["gemms"]
        self.assertEqual(
            [gemm["pass"] for gemm in gemms[:3]], ["forward", "grad_input", "grad_weight"]
        )
        self.assertEqual(len(gemms), 7)


if __name__ == "__main__":
    main()
