"""scripts/gpu-check against tests/stand_in. No real GPU takes part."""

import json
import re
import subprocess
import tarfile
import unittest
from pathlib import Path

from harness import ROOT, SHARDIFF, Case, main
from stand_in import STAND_IN, StandIn


def gpu_check(case, **variables):
    """The exit status, the last line, and the outcome of each check by its name."""
    # Speed is not what is tested here.
    defaults = {"PYTHON": "false", "TIME_FACTOR": "20", "MINUTES": "60"}
    command = [ROOT / "scripts" / "gpu-check", case.dir / "out", SHARDIFF]
    done = subprocess.run(
        command, capture_output=True, text=True, env=case.env | defaults | variables
    )
    *lines, totals = (case.dir / "out" / "summary.txt").read_text().splitlines()
    outcomes = {re.match(r"\w+ +([\w-]+)", line)[1]: line.split()[0] for line in lines}
    return done.returncode, totals, outcomes


def record(case, name):
    with tarfile.open(case.dir / "out" / "records.tar.gz") as archive:
        return archive.extractfile(f"records/{name}").read().decode()


@unittest.skipIf(Path("/dev/nvidiactl").exists(), "this machine has a GPU")
class WithoutGpu(Case):
    def test_it_carries_on_after_failures(self):
        self.assertEqual(gpu_check(self)[:2], (1, "0 passed, 21 failed, 1 skipped"))

    def test_checks_with_no_time_left_fail(self):
        self.assertEqual(gpu_check(self, MINUTES="0", ONLY="doctor")[2]["doctor"], "FAILED")
        self.assertIn("no time", (self.dir / "out" / "summary.txt").read_text())


class WithStandIns(StandIn):
    def test_every_check_passes_with_libraries_that_only_python_knows(self):
        if b"ncclAllReduce" not in Path(STAND_IN).read_bytes():
            self.skipTest("this build has no NCCL")
        python = self.move_libraries_into_wheels()
        status, totals, _ = gpu_check(self, PYTHON=str(python))
        self.assertEqual((status, totals), (0, "24 passed, 0 failed, 0 skipped"))
        # Once for the libraries, and once in the place of each script that needs PyTorch.
        self.assertEqual((self.dir / "asked").read_text(), "asked\n" * 4)
        self.assertEqual(
            sorted(path.name for path in (self.dir / "out").iterdir()),
            ["records.tar.gz", "summary.txt"],
        )
        self.assertEqual(json.loads(record(self, "algos-4096.json"))["gemms"][0]["k"], 4096)

    def test_a_misbehaving_algorithm_is_a_finding_and_a_failing_default_a_failure(self):
        for fault, status, outcome in (
            ("illegal-address", 0, "found"),
            ("fails", 0, "found"),
            ("lt-fails", 1, "FAILED"),
            ("drops-tail", 0, "found"),
        ):
            with self.subTest(fault):
                done = gpu_check(self, ONLY="algos-k-2056", STAND_IN_FAULT=fault)
                self.assertEqual((done[0], done[2]["algos-k-2056"]), (status, outcome))
        self.assertIn("last 8 terms", record(self, "algos-k-2056.json"))

    def test_no_algorithm_is_excused_only_on_a_gpu_without_the_dtype(self):
        for fault, outcome in (("no-fp8", "FAILED"), ("no-fp8,ampere", "unsupported")):
            outcomes = gpu_check(self, ONLY="run-e4m3", STAND_IN_FAULT=fault)[2]
            self.assertEqual(outcomes["run-e4m3"], outcome)


if __name__ == "__main__":
    main()
