"""Whole training steps: the jobs in tests/torch/jobs, and the shadow run's own tests."""

import json
import os
import subprocess
from fnmatch import fnmatchcase

from harness import ROOT, SHARDIFF, TORCH_PYTHON, Case, faults, main, make_captures, needs_torch


@needs_torch()
class Jobs(Case):
    @classmethod
    def setUpClass(cls):
        cls.root = make_captures(cls, "run_jobs.py")

    def check(self, name, *flags, status=None):
        return self.report(
            "check", self.root / name / "full", self.root / name / "sharded", *flags, status=status
        )

    def test_every_case_gets_its_verdict_place_and_cause(self):
        paths = sorted(self.root.glob("*/case.json"))
        self.assertGreater(len(paths), 70)
        for path in paths:
            with self.subTest(path.parent.name):
                want = json.loads(path.read_text())
                self.assertFalse(want["crashed"])
                report = self.check(path.parent.name)
                said = (
                    report["first_faulty"],
                    report["step"]["fault"],
                    report.get("missing"),
                    faults(report),
                )
                self.assertIn(report["verdict"], want["verdicts"], said)
                if "place" in want:
                    self.assertTrue(fnmatchcase(report["first_faulty"], want["place"]), said)
                if want.get("cause"):
                    self.assertIn(want["cause"], faults(report), said)
                if "missing" in want:
                    self.assertIn(want["missing"], report["missing"][0]["what"])
                if "sensitivity" in want:
                    coverage = report["coverage"]
                    self.assertLess(
                        coverage.pop("sensitivity"), want["sensitivity"], report["notes"]
                    )
                    for kind in ("parameters", "gradients", "updates"):
                        self.assertEqual(coverage[kind]["compared"], coverage[kind]["total"])
                if "lost" in want:
                    self.assertEqual(report["step"]["lost_twins"][0]["modules"], ["1"])
                    self.assertIn("rounding entered the twins", " ".join(report["notes"]))

    def folder_of(self, case):
        return next(self.root.glob(f"{case}-*")).name

    def test_the_place_has_ranks_tokens_and_size(self):
        fault = self.check(self.folder_of("ulysses-local_positions"), status=1)["step"]["fault"]
        self.assertEqual(
            (fault["pass"], fault["step"], fault["rows"]), ("forward", 1, "tokens 6 to 11")
        )
        self.assertGreater(fault["difference"], 0.01)
        fault = self.check(self.folder_of("gated_mlp-compact_tiny_scale"), status=1)["step"][
            "fault"
        ]
        self.assertAlmostEqual(fault["factor"], 1.000001, 12)

    def test_the_sides_can_be_exchanged_or_both_sharded(self):
        for case in ("gated_mlp-ok", "convolutions-ok", "flat_zero-ok"):
            sharded = self.root / self.folder_of(case) / "sharded"
            self.assertEqual(self.report("check", sharded, sharded)["verdict"], "identical")
            self.report("check", sharded, sharded.with_name("full"))

    def test_an_allowed_loss_of_precision_passes(self):
        name = self.folder_of("wrappers-compressed")
        self.assertTrue(
            self.check(name, "--allow low-precision-reduction", status=0)["causes"][0]["allowed"]
        )

    def test_no_fail_on_passes_a_defect(self):
        for what in ("bits", "tolerance"):
            self.check(self.folder_of("convolutions-mean_of_means"), "--fail-on", what, status=1)

    def test_a_report_is_shown_and_replayed_as_it_was(self):
        folder = self.root / self.folder_of("packing-sees_earlier_documents")
        text = self.shardiff(
            "check", folder / "full", folder / "sharded", "--json r.json", status=1
        ).stdout
        self.assertIn(
            "forward, step 1: layers.0.out/input, rank 0, tokens 0 to 5 of sequences 1 to 2",
            " ".join(text.split()),
        )
        self.assertEqual(self.shardiff("show r.json", status=None).stdout, text)
        self.assertEqual(
            self.report(
                "replay r.json --files",
                folder.parent,
                "--files",
                folder / "full",
                "--files",
                folder / "sharded",
            )["verdict"],
            "same",
        )


@needs_torch()
class Package(Case):
    def run_tests(self, script, *arguments):
        env = os.environ | {"PYTHONPATH": str(ROOT / "python"), "SHARDIFF": SHARDIFF}
        done = subprocess.run(
            [TORCH_PYTHON, ROOT / script, *arguments], env=env, capture_output=True, text=True
        )
        self.assertEqual(done.returncode, 0, done.stdout + done.stderr)

    def test_the_shadow_run(self):
        self.run_tests("tests/torch/shadow_test.py")

    def test_the_wide_forms(self):
        self.run_tests("tests/torch/wide_forms_test.py")

    def test_gpu_checks_capture_of_attention_passes_with_the_cpus_kernel(self):
        self.run_tests("scripts/capture_attention.py", SHARDIFF, self.dir, "cpu")

    def test_one_changed_operator_never_passes(self):
        self.run_tests("tests/torch/mutation_test.py")


if __name__ == "__main__":
    main()
