"""A seeded part of the benchmark of verdicts, whose cases PyTorch computes."""

import subprocess

from harness import ROOT, SHARDIFF, TORCH_PYTHON, Case, main, needs_torch


@needs_torch()
class Verdicts(Case):
    def test_no_false_alarm_no_miss_and_the_right_causes(self):
        script = ROOT / "benchmarks" / "verdicts" / "score.py"
        sizes = ["--correct", "600", "--faults", "300", "--no-models"]
        done = subprocess.run(
            [TORCH_PYTHON, script, SHARDIFF, *sizes], capture_output=True, text=True, env=self.env
        )
        self.assertEqual(done.returncode, 0, done.stdout + done.stderr)


if __name__ == "__main__":
    main()
