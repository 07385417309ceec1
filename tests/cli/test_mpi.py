import os
import shutil
import signal
import time
from pathlib import Path

from harness import SMALL, Case, faults, main


def mpirun(ranks):
    options = "--allow-run-as-root --oversubscribe --mca pml ob1 --mca btl self,vader"
    options += " --mca oob_tcp_if_include lo"
    return ["mpirun", *options.split(), "-n", str(ranks)]


def started_ranks(launcher):
    """Leaves out a child that is not yet shardiff: stopping that one would hang mpirun itself."""
    children = Path(f"/proc/{launcher}/task/{launcher}/children").read_text().split()
    return [int(pid) for pid in children if Path(f"/proc/{pid}/comm").read_text() == "shardiff\n"]


class Mpi(Case):
    def setUp(self):
        super().setUp()
        if (
            not shutil.which("mpirun")
            or self.shardiff("run clip --collective mpi", status=None).returncode == 3
        ):
            self.skipTest("this needs mpirun, and a build with MPI")
        self.env["ASAN_OPTIONS"] = "detect_leaks=0"  # Open MPI's own

    def test_two_ranks_give_the_in_process_bits(self):
        for flags in (
            "column-linear --overlap",
            "layernorm --split hidden --dtype fp32",
            "block --sequence-parallel --dtype fp16",
            "all-reduce --reduce mean",
        ):
            apart = self.report("run --collective mpi", flags, SMALL, launcher=mpirun(2))
            together = self.report("run --ranks 2", flags, SMALL)
            self.assertEqual(
                [t["hash"] for t in apart["tensors"]], [t["hash"] for t in together["tensors"]]
            )

    def test_three_and_four_ranks_are_judged(self):
        self.assertEqual(
            self.report("run row-linear --collective mpi --trials 2", launcher=mpirun(3))[
                "verdict"
            ],
            "rounding",
        )
        self.assertIn(
            "mpi",
            self.report("run grad-sync --shard-size 2 --collective mpi", SMALL, launcher=mpirun(4))[
                "environment"
            ],
        )
        report = self.report(
            "run clip --inject double-count --collective mpi", launcher=mpirun(4), status=1
        )
        self.assertEqual(faults(report), ["double-count"])

    def test_a_rank_that_hangs_or_dies_ends_the_run(self):
        # It is mpirun that reports a death, in words that depend on how far the ranks had got.
        died = "signal 9|the job has been aborted"
        for how, reason in ((signal.SIGSTOP, "has died or hangs"), (signal.SIGKILL, died)):
            with self.start(
                "run row-linear --collective mpi --trials 1e6 --timeout 3",
                SMALL,
                launcher=mpirun(2),
            ) as process:
                try:
                    while len(ranks := started_ranks(process.pid)) < 2:
                        self.assertIsNone(process.poll())
                        time.sleep(0.05)
                    os.kill(ranks[1], how)
                    self.assertRegex("".join(process.communicate(timeout=120)), reason)
                finally:
                    process.kill()
            self.assertNotEqual(process.returncode, 0)

    def test_it_needs_a_launcher(self):
        self.refuses("needs a launcher", "run clip --collective mpi")


if __name__ == "__main__":
    main()
