"""A pass needs evidence. Without it the verdict is inconclusive, in every command."""

import json
import math

from harness import SMALL, Case, main, save

NAN_INPUT = {"input": ([2, 2], [math.nan, 1, 2, 3]), "weight": ([1, 2], [3, 4])}


class Inconclusive(Case):
    def setUp(self):
        super().setUp()
        save(self.dir / "nan.safetensors", NAN_INPUT)
        self.run_on_nan = "run row-linear --ranks 2 --inputs nan.safetensors"

    def test_the_report_says_what_is_missing_and_suggests_no_tolerance(self):
        report = self.report(self.run_on_nan, status=4)
        self.assertEqual(report["verdict"], "inconclusive")
        self.assertIn("of output, grad_weight could not be judged", report["missing"][0]["what"])
        self.assertNotIn("assert_close(", self.shardiff(self.run_on_nan, status=4).stdout)

    def test_fail_on_bits_still_asks_only_for_bits(self):
        self.shardiff(self.run_on_nan, "--fail-on bits")

    def test_two_norms_of_zero_show_nothing(self):
        report = self.report("check clip --norms 0 0 --ranks 2 --dtype fp32", status=4)
        self.assertEqual(report["missing"][0]["what"], "Both norms are zero")

    def test_algorithms_that_all_give_zero_show_nothing(self):
        save(self.dir / "zeros", NAN_INPUT | {"input": ([2, 2], [0, 0, 0, 0])})
        report = self.report("algos row-linear --ranks 2 --inputs zeros", status=4)
        self.assertIn("all zero", report["missing"][0]["what"])

    def test_an_empty_batch_shows_nothing(self):
        save(
            self.dir / "e",
            {"input": ([0, 2], []), "weight": ([1, 2], [3, 4]), "output": ([0, 1], [])},
        )
        self.assertEqual(self.report("check row-linear e e", status=4)["verdict"], "inconclusive")

    def test_in_a_sweep_a_fault_outranks_it_and_it_outranks_a_pass(self):
        save(self.dir / "good.safetensors", NAN_INPUT | {"input": ([2, 2], [5, 1, 2, 3])})
        axes = {"inputs": ["good.safetensors", "nan.safetensors"]}
        (self.dir / "plan.json").write_text(
            json.dumps({"op": "row-linear", "ranks": 2, "axes": axes})
        )
        plan = "sweep plan.json"
        self.shardiff(plan, "--dir a", status=4)
        self.shardiff(plan, "--inject missing-reduction --dir b", status=1)
        lines = (self.dir / "a" / "results.jsonl").read_text().splitlines()
        self.assertEqual(json.loads(lines[1])["verdict"], "inconclusive")
        self.assertIn("inconclusive", (self.dir / "a" / "summary.csv").read_text())
        for form in ("text", "markdown", "html"):
            self.assertIn("inconclusive", self.shardiff("show a --format", form).stdout)
        self.shardiff("diff a a")

    def test_a_planted_fault_that_passes_says_whether_it_changed_a_bit(self):
        unchanged = self.report("run rmsnorm --scale 1000 --inject wrong-epsilon=1e-6", SMALL)
        self.assertFalse(unchanged["inject_changed_bits"])
        self.assertIn("changed no bit", " ".join(unchanged["notes"]))
        faint = "run row-linear --dtype fp32 --inject wrong-scale=1.0000002"
        self.assertTrue(self.report(faint, SMALL)["inject_changed_bits"])


if __name__ == "__main__":
    main()
