"""Some of the jobs in tests/torch/jobs again, with no shadow run."""

from captured_jobs import CapturedJobs
from harness import faults, main, make_captures, needs_torch

CORRECT = (
    "gated_mlp/ok",
    "grouped_heads/ok",
    "key_biases/ok",
    "reduced_in_a_hook/ok",
    "two_by_two/ok",
    "updates/ok",
)
# Faults that are still named, because they are large or because a setting shows them.
FAULTY = (
    "grouped_heads/short_window",
    "grouped_heads/other_heads",
    "key_biases/early_gradient_larger",
    "learned_positions/late",
    "split_tokens/local_positions",
    "tagging/loss_scaled",
    "tagging/mean_of_means",
    "tagging/overwritten",
    "two_by_two/gain_unreduced",
    "two_by_two/unreduced",
    "updates/other_limit",
    "updates/other_rate",
    "updates/state_lost",
)


@needs_torch()
class WithoutTwins(CapturedJobs):
    @classmethod
    def setUpClass(cls):
        cls.root = make_captures(cls, "run_jobs.py", *CORRECT, *FAULTY, "--no-shadow")

    def test_correct_runs_pass_and_faults_are_named(self):
        for name, want in self.cases(2 * len(CORRECT) + len(FAULTY)):
            with self.subTest(name):
                report = self.check(name)
                self.assertFalse(report["step"]["twins"])
                self.assertIn(report["verdict"], want["verdicts"])
                self.assertEqual(faults(report)[:1], [want["cause"]] if "cause" in want else [])

    def test_a_scaled_loss_gets_no_tolerance(self):
        report = self.check("tagging-loss_scaled-bfloat16", status=1)
        self.assertAlmostEqual(report["step"]["fault"]["factor"], 1.15, delta=0.01)
        self.assertNotIn("rounding", report["step"])
        self.assertFalse([each for each in report["tensors"] if each.get("suggested")])

    def test_a_gradient_of_pure_noise_hides_nothing_behind_it(self):
        report = self.check("key_biases-early_gradient_larger-bfloat16", status=1)
        self.assertEqual(report["step"]["fault"]["tensor"], "0.weight.grad")


if __name__ == "__main__":
    main()
