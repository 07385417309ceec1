"""What a pass covers: the jobs in tests/torch/whole_step."""

import json

from captured_jobs import CapturedJobs
from harness import main, make_captures, needs_torch


@needs_torch()
class WholeStep(CapturedJobs):
    @classmethod
    def setUpClass(cls):
        cls.root = make_captures(cls, "run_jobs.py", "--jobs", "whole_step")

    def test_every_case_gets_its_verdict_place_and_cause(self):
        self.assert_every_answer(70)

    def test_every_kind_of_end_result_is_listed(self):
        def listed(case, kind):
            results = self.check(self.folder_of(case), status=0)["step"]["results"]
            return {each["name"] for each in results if each["kind"] == kind}

        self.assertEqual(listed("boundary-ok", "output"), {"model/output", "model/grad_input"})
        self.assertEqual(listed("losses-ok", "loss"), {"model/output.size", "loss"})
        self.assertIn("outside.0", listed("two_optimizers-ok", "update"))
        self.assertLess(
            {"1.mean", "0.0.weight.average", "state.0"}, listed("kept_state-ok", "state")
        )

    def test_an_update_is_measured_against_the_update(self):
        fault = self.check(self.folder_of("two_optimizers-second_rate"))["step"]["fault"]
        self.assertAlmostEqual(fault["difference"], 0.1, places=3)

    def test_a_weak_pass_does_not_claim_the_same_function(self):
        sides = self.sides(self.folder_of("raw_kernels-in_bf16"))
        text = self.shardiff("check", *sides, "--sensitivity 5000% --json r.json").stdout
        self.assertNotIn("the same function", text)
        report = json.loads((self.dir / "r.json").read_text())
        self.assertEqual(report["config"]["sensitivity"], 50)
        self.assertGreater(report["coverage"]["sensitivity"], 1e-3)

    def test_a_sensitivity_must_be_a_share_above_zero(self):
        sides = self.sides(self.folder_of("boundary-ok"))
        self.refuses("above zero", "check", *sides, "--sensitivity 0")
        self.refuses("goes with two captures", "check", sides[0], "--sensitivity 1%")

    def test_one_folder_of_a_correct_run_has_no_fault(self):
        for name, want in self.cases(70):
            if "identical" in want["verdicts"]:
                with self.subTest(name):
                    report = self.report("check", self.sides(name)[1], status=None)
                    self.assertIn(report["verdict"], ("identical", "rounding", "inconclusive"))

    def test_allowed_local_statistics_leave_the_rest_untested(self):
        report = self.check(
            self.folder_of("batch_norm-local"), "--allow local-statistics", status=4
        )
        self.assertIn("micro-batch", report["missing"][0]["remedy"])


if __name__ == "__main__":
    main()
