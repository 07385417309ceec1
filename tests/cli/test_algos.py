"""algos against tests/stand_in, whose algorithms can misbehave. No real GPU takes part."""

import json
import signal
import time
from pathlib import Path

from harness import main, tensor
from stand_in import SHAPE, StandIn

TINY = "--tokens 4 --in 70 --out 4 --ranks 1"


def names_in(gemm):
    return [name for group in gemm["classes"] for name in group["algorithms"]]


class Algos(StandIn):
    def study(self, fault, *flags, status=0):
        """With a budget that no machine is too slow for."""
        flags = ("algos --budget 600", *flags)
        return self.report(*flags, status=status, env={"STAND_IN_FAULT": fault})

    def text_of(self, report):
        (self.dir / "shown.json").write_text(json.dumps(report))
        return " ".join(self.shardiff("show shown.json").stdout.split())


class Classes(Algos):
    def test_algos_finds_the_other_class_and_the_way_out(self):
        report = self.study("", "--out-dtype fp32", SHAPE)
        full, shard = report["gemms"][:2]
        self.assertEqual(sum(len(group["algorithms"]) for group in full["classes"]), 22)
        self.assertIn("split-k=2", shard["chosen"])
        self.assertEqual(full["classes"][0]["schedule"], "serial")
        self.assertEqual(
            [(a["same_class"], a["split_sum"]) for a in report["answers"]],
            [(False, False), (False, True), (True, False)],
        )
        for flags, verdict in (
            ("", "rounding"),
            ("--algo " + report["answers"][0]["algo"], "identical"),
        ):
            self.assertEqual(
                tensor(self.report("run column-linear --out-dtype fp32", SHAPE, flags), "output")[
                    "verdict"
                ],
                verdict,
            )

    def test_exhaustive_adds_algorithms_but_no_class(self):
        usual, every = (self.study("", TINY, flag)["gemms"][0] for flag in ("", "--exhaustive"))
        self.assertEqual(
            {group["hash"] for group in usual["classes"]},
            {group["hash"] for group in every["classes"]},
        )
        self.assertGreater(
            len(every["classes"][0]["algorithms"]), len(usual["classes"][0]["algorithms"])
        )
        self.assertEqual((len(usual["cut_off"]), every["cut_off"]), (1, []))

    def test_the_headline_says_which_pass_differs_and_why(self):
        self.assertIn(
            "The bits differ in grad_input, where the ranks split the sum. "
            "They are the same in forward and grad_weight.",
            self.text_of(self.study("", "--tokens 4 --in 64 --out 8 --ranks 2")),
        )
        self.assertIn(
            "differ in forward, where the shard's GEMM adds in another order, and in grad_input",
            self.text_of(self.study("", SHAPE)),
        )

    def test_only_the_defaults_own_partial_sums_get_a_note(self):
        self.assertEqual(self.study("", SHAPE)["notes"], [])
        (self.dir / "split.json").write_text('{"sharded.split-k": 2, "split-scheme": "in-place"}')
        report = self.report("algos split.json --backend sim:h100", SHAPE)
        self.assertIn("By default the sharded forward GEMM uses split-K", report["notes"][0])
        self.assertEqual(["narrow_partials" in gemm for gemm in report["gemms"][:2]], [False, True])

    def test_many_known_slices_are_no_loss_of_precision(self):
        for k in (37, 100, 200):
            report = self.study(
                "many-slices", f"--exhaustive --tokens 16 --in {k} --out 16 --ranks 1"
            )
            self.assertTrue(
                any("split-k=32,scheme=in-place" in name for name in names_in(report["gemms"][0]))
            )

    def test_the_budget_spares_the_defaults_and_counts_the_rest(self):
        forward = self.report("algos --budget 0", SHAPE)["gemms"][0]
        self.assertEqual(names_in(forward), [forward["chosen"]])
        self.assertIn("21 algorithms that there was no time to run", forward["cut_off"])
        self.refuses("--budget takes seconds", "algos --budget soon")

    def test_launches_share_the_cost_of_the_timer(self):
        # A stand-in's launch takes 10 microseconds, and its timer 20.
        self.assertEqual(self.study("", TINY)["gemms"][0]["classes"][0]["best_us"], 11)

    def test_a_weight_of_one_row_or_column_is_studied(self):
        for sizes in ("--in 1 --out 8", "--in 8 --out 1"):
            forward = self.study("", "--tokens 4 --ranks 1", sizes)["gemms"][0]
            self.assertEqual((forward["heuristic"], forward["chosen"][:7]), (None, "classic"))
            self.assertGreater(len(names_in(forward)), 10)

    def test_a_pin_keeps_its_scheduling_mode(self):
        layer = "column-linear --tokens 4 --in 100 --out 8 --ranks 1 --out-dtype fp32"
        names = names_in(self.study("scheduling", layer)["gemms"][0])
        (pin,) = [name for name in names if "scheduling=1" in name and "split" not in name]
        report = self.report(
            "run", layer, "--sharded.algo", pin, env={"STAND_IN_FAULT": "scheduling"}
        )
        self.assertEqual(report["gemms"][3]["chosen"], pin)
        self.assertEqual(tensor(report, "output")["verdict"], "rounding")


class Misbehaviour(Algos):
    def test_wrong_results_are_caught(self):
        for fault, problem in (
            ("drops-terms", "last 1 term"),
            ("unwritten", "unwritten"),
            ("overrun", "outside its output"),
        ):
            classes = self.study(fault, SHAPE, status=1)["gemms"][0]["classes"]
            broken = [group for group in classes if group["problems"]]
            self.assertEqual(
                {name[:5] for group in broken for name in group["algorithms"]}, {"id=21"}
            )
            self.assertIn(problem, " ".join(broken[0]["problems"]))

    def test_refusals_are_counted(self):
        report = self.study("refuses-to-start", SHAPE)
        self.assertNotIn("id=21", json.dumps(report["gemms"]))
        self.assertEqual([gemm["refused"] for gemm in report["gemms"]], [10] * 6)
        self.assertIn("60 algorithms", report["notes"][0])

    def test_an_algorithm_that_fails_is_named(self):
        report = self.study("fails", TINY, status=1)
        failed = report["gemms"][0]["failed"]
        self.assertEqual([failure["algorithm"][:5] for failure in failed], ["id=21"] * 10)
        self.assertIn("(the kernel could not be launched)", failed[0]["reason"])
        self.assertIn("None of them runs by default", self.text_of(report))

    def test_a_default_that_does_not_run_is_no_pass(self):
        for fault in ("lt-fails", "lt-refuses", "gemm", "all-illegal"):
            with self.subTest(fault):
                report = self.study(fault, TINY, status=1)
                forward = report["gemms"][0]
                self.assertEqual(forward["failed"][0]["algorithm"], forward["chosen"])
                self.assertEqual((report["verdict"], report["causes"]), ("defect", []))
                self.assertFalse(report["answers"][0]["compared"])
                self.assertIn("fails, as it runs by default", self.text_of(report))

    def test_the_search_outlives_a_fault_a_crash_and_a_hang(self):
        sound = self.study("refuses-to-start", TINY)["gemms"]
        for fault, reason in {
            "illegal-address": "error 700",
            "crashes": "died (Killed)",
            "hangs": "did not finish in 2 s",
        }.items():
            with self.subTest(fault):
                report = self.study(
                    fault, TINY, "--timeout", 2 if fault == "hangs" else 600, status=1
                )
                for gemm, expected in zip(report["gemms"], sound, strict=True):
                    # Id 41 is tried after id 21, so in a new process.
                    self.assertEqual(gemm["classes"], expected["classes"])
                    self.assertEqual([f["algorithm"][:5] for f in gemm["failed"]], ["id=21"] * 2)
                    self.assertIn(reason, gemm["failed"][0]["reason"])
                    self.assertIn("8 more of id=21, after 2 faulted or hung", gemm["cut_off"])
                self.assertIn("forward, unsharded (4 x 4 x 70), id=21", self.text_of(report))

    def test_python_is_asked_once_however_many_workers_start(self):
        python = self.move_libraries_into_wheels()
        self.study("crashes", TINY, "--from-python", python, status=1)
        self.assertEqual((self.dir / "asked").read_text(), "asked\n")

    def test_a_hung_worker_ends_with_shardiff(self):
        with self.start(
            "algos --backend cuda --timeout 600", TINY, env={"STAND_IN_FAULT": "hangs"}
        ) as process:
            children = Path(f"/proc/{process.pid}/task/{process.pid}/children")
            while not children.read_text():
                time.sleep(0.01)
            process.send_signal(signal.SIGKILL)
            # The worker holds the pipe of standard error open for as long as it lives.
            self.assertEqual(process.communicate(timeout=300)[0], "")

    def test_a_gpu_that_cannot_start_is_no_finding(self):
        for fault, reason in {"busy": "make a context", "old-driver": "older driver"}.items():
            self.refuses(reason, "algos", TINY, status=3, env={"STAND_IN_FAULT": fault})


if __name__ == "__main__":
    main()
