"""Whole training steps: the jobs in tests/torch/jobs, and the shadow run's own tests."""

import json
from pathlib import Path

from captured_jobs import CapturedJobs
from harness import ROOT, SHARDIFF, Case, main, make_captures, needs_torch


@needs_torch()
class Jobs(CapturedJobs):
    @classmethod
    def setUpClass(cls):
        cls.root = make_captures(cls, "run_jobs.py")

    def test_every_case_gets_its_verdict_place_and_cause(self):
        self.assert_every_answer(170)

    def test_a_correct_run_is_told_why_its_bits_differ(self):
        account = self.check("grouped_heads-ok-bfloat16", status=0)["step"]["rounding"]
        # The first sum that is split is that of the first output projection.
        self.assertEqual(account["first_different"], "1.o/output")
        self.assertIsNone(account["more_accurate"])
        self.assertEqual(set(account["tolerances"]), {"loss", "outputs", "gradients"})
        shares = [source["share"] for source in account["sources"]]
        self.assertEqual(shares, sorted(shares, reverse=True))
        # Data parallelism changes no bit until the ranks' gradients are added.
        account = self.check("key_biases-ok-float32", status=0)["step"]["rounding"]
        self.assertRegex(account["first_different"], r"^2\..*\.grad$")
        self.assertEqual(account["all_noise"], ["1.k.bias", "2.k.bias"])

    def test_the_page_plots_depth_and_maps_the_fault(self):
        name = self.folder_of("grouped_heads-early_keys")
        step = self.check(name, status=1)["step"]
        at = [point["tensor"] for point in step["depth"]].index("1.o/input")
        self.assertLess(max(point["twins"] for point in step["depth"][:at]), 1e-12)
        self.assertGreater(step["depth"][at]["twins"], 0.01)
        tokens, columns, ranks = step["fault"]["maps"]
        self.assertEqual(tokens["strips"], ["0" + "9" * 13] * 2)
        self.assertEqual(columns["strips"], ["0" * 48 + "9" * 48])
        self.assertEqual([set(strip) for strip in ranks["strips"]], [{"0"}, {"0", "9"}])
        page = self.shardiff("check", *self.sides(name), "--format html", status=1).stdout
        for part in (
            "The forward pass",
            "The backward pass",
            "first fault",
            "By token",
            "By column",
        ):
            self.assertIn(part, page)

    def test_no_report_holds_a_token_id(self):
        """The jobs' SECRET is the commonest target, so most indices of the head would be it."""
        for case in ("tagging-secret_row_lost", "tagging-other_targets", "shared_batch-ok"):
            report = self.check(self.folder_of(case))
            self.assertNotRegex(json.dumps(report), r"[\[ ]173[\], ]")
            self.assertNotIn(
                200, [each["extent"] for each in (report["step"]["fault"] or {}).get("maps", [])]
            )
        head = next(each for each in report["tensors"] if each["name"] == "head/grad_weight")
        self.assertGreater(head["bitwise"]["different"], 0)
        self.assertIsNone(head["bitwise"]["first_at"])

    def test_markdown_fits_an_issue_and_alike_notes_are_said_once(self):
        report = self.check(self.folder_of("tagging-overwritten"))
        results = report["step"]["results"]
        right = next(each for each in results if each["verdict"] == "rounding")
        results[:0] = [right | {"name": f"layers.{n}.weight"} for n in range(5000)]
        report["notes"] = [f"Before layers.{n}.mlp, it grows to {n / 7}." for n in range(27)]
        for name in ("words.weight", "very_long_" * 9000):
            results[0]["name"], results[0]["verdict"] = name, "defect"
            (self.dir / "r.json").write_text(json.dumps(report))
            text = self.shardiff("show r.json --format markdown", status=None).stdout
            self.assertLess(len(text), 20_000)
            self.assertIn("| hidden.weight | gradient |", text)
            self.assertEqual(text.count("it grows to"), 1)
            self.assertIn("26 more like this", text)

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
        for case in ("gated_mlp-ok-bfloat16", "convolutions-ok-bfloat16", "flat_zero-ok-float32"):
            sharded = self.root / case / "sharded"
            twice = self.report("check", sharded, sharded)
            self.assertEqual(twice["verdict"], "identical")
            self.assertIn("the same capture", " ".join(twice["notes"]))
            exchanged = self.report("check", sharded, sharded.with_name("full"))
            self.assertIn("Swap them", " ".join(exchanged["notes"]))

    def test_a_sharded_side_of_one_rank_gets_a_note(self):
        report = self.check(self.folder_of("kernels-ok_thread"))
        self.assertIn("Both captures have one rank", " ".join(report["notes"]))

    def test_a_fused_weight_is_suspected_but_not_blamed(self):
        fault = self.check(self.folder_of("own_classes-fused_weight_cut_whole"))["step"]["fault"]
        self.assertIn("0.up.weight is twice as wide as 0.down.weight", fault["observation"])

    def test_shards_of_one_capture_are_not_taken_for_wrong_replicas(self):
        report = self.report("check", self.sides(self.folder_of("own_classes-ok"))[1], status=4)
        self.assertIn("0.up.linear/weight", report["missing"][0]["what"])

    def test_the_table_says_why_a_faulty_tensor_agrees(self):
        sides = self.sides(self.folder_of("two_by_two-unreduced"))
        text = self.shardiff("check", *sides, status=1).stdout
        self.assertRegex(text, "(?m)^> .* once the ranks' values are added up$")

    def test_an_allowed_loss_of_precision_passes(self):
        name = self.folder_of("wrappers-compressed")
        self.assertTrue(
            self.check(name, "--allow low-precision-reduction", status=0)["causes"][0]["allowed"]
        )

    def test_no_fail_on_passes_a_defect(self):
        for what in ("bits", "tolerance"):
            self.check(self.folder_of("convolutions-mean_of_means"), "--fail-on", what, status=1)

    def test_no_tolerance_passes_untested(self):
        report = self.check(self.folder_of("key_biases-ok"), "--fail-on tolerance", status=4)
        self.assertIn("has nothing to test", " ".join(report["notes"]))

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
        self.python(ROOT / script, *arguments)

    def test_the_shadow_run(self):
        self.run_tests("tests/torch/shadow_test.py")

    def test_the_wide_forms(self):
        self.run_tests("tests/torch/wide_forms_test.py")

    def test_gpu_checks_whole_steps_pass_with_the_cpus_kernels(self):
        self.run_tests("scripts/capture_steps.py", Path(SHARDIFF), self.dir, "cpu")

    def test_suggested_tolerances_hold_on_other_data(self):
        self.run_tests("tests/torch/tolerance_test.py")


if __name__ == "__main__":
    main()
