"""Compiled code under `verify` and `record --plain`. The answers are model-labelled."""

from harness import MANIFEST, faults, main, manifest_of, needs_torch
from test_verify import SCRIPTS, Verifying, command


def line_of(report):
    lines = (SCRIPTS / "unseeded" / "compiled.py").read_text().splitlines()
    return lines[report["source"][0]["line"] - 1]


@needs_torch()
class PlainRun(Verifying):
    def test_correct_compilations_pass_at_the_sensitivity_of_rounding(self):
        for case, ranks in (("inductor", 2), ("fsdp2", 2), ("whole_step", 1)):
            with self.subTest(case):
                report = self.verify(command("compiled", case, ranks), "--steps 2")
                (plain_run,) = report["step"]["plain_runs"]
                self.assertTrue(1e-4 <= plain_run["sensitivity"] <= 1e-3, plain_run)
                self.assertNotIn("nondeterministic", [each["name"] for each in report["causes"]])
        MANIFEST.validate(manifest_of(self.dir / "runs" / "candidate" / "rank0.safetensors"))

    def test_a_wrong_backward_pass_on_one_rank_has_its_gradient_and_its_region(self):
        report = self.verify(command("compiled", "wrong_backward"), status=1)
        fault = report["step"]["fault"]
        self.assertEqual(faults(report), ["miscompiled"])
        self.assertEqual((fault["module"], fault["pass"], fault["ranks"]), ("1", "backward", [1]))
        self.assertIn(fault["tensor"], ("1.up.weight.grad", "1.up.bias.grad"))
        self.assertIn("model(x)", line_of(report))

    def test_a_wrong_update(self):
        report = self.verify(command("compiled", "wrong_update", 1), status=1)
        self.assertEqual(
            (faults(report), report["step"]["fault"]["pass"]), (["miscompiled"], "update")
        )

    def test_record_and_check(self):
        def record(case, *flags):
            self.python("-m shardiff record run", *flags, *command("compiled", case, 1)[1:])

        record("wrong_forward")
        self.assertIn("--plain", self.report("check run run", status=4)["missing"][0]["remedy"])
        self.report("check run run --allow eager")
        record("wrong_forward", "--plain")
        for words in ("check run run", "check run"):
            report = self.report(words, status=1)
            self.assertEqual(
                (faults(report), report["step"]["fault"]["pass"]), (["miscompiled"], "forward")
            )
        self.assertIn("The first wrong gradient is", report["causes"][0]["evidence"])
        self.report("check run run --allow miscompiled")

        # That plain run is not this capture's.
        record("other_weights_each_time")
        self.assertIn("--plain", self.report("check run run", status=4)["missing"][0]["remedy"])
        record("other_weights_each_time", "--plain")
        self.assertIn(
            "other weights or data", self.report("check run run", status=4)["missing"][0]["what"]
        )


if __name__ == "__main__":
    main()
