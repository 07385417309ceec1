"""Captures of real PyTorch models, which the scripts in tests/torch write."""

import json
import os

from harness import Case, faults, main, make_captures, needs_torch


@needs_torch()
class Captures(Case):
    @classmethod
    def setUpClass(cls):
        cls.root = make_captures(cls, "make_captures.py")
        cls.cases = [
            json.loads(path.read_text()) | {"dir": path.parent}
            for path in sorted(cls.root.glob("*/case.json"))
        ]

    def check(self, case, status, sides=("full", "sharded")):
        return self.report("check", *(case["dir"] / side for side in sides), status=status)

    def test_correct_runs_raise_no_alarm_together_or_alone(self):
        correct = [case for case in self.cases if case["fault"] is None]
        self.assertGreaterEqual(len(correct), 12)
        for case in correct:
            with self.subTest(case["dir"].name):
                report = self.check(case, 0)
                self.assertIsNone(report["first_faulty"])
                self.assertNotIn("the difference grows", " ".join(report["notes"]))
                judged = {
                    t["name"].split("/")[1] for t in report["tensors"] if t["error"]["sharded"]
                }
                self.assertLessEqual({"output", "grad_input", "grad_weight"}, judged)
                self.assertIn("sharded.torch", report["environment"])
                self.assertTrue(self.check(case, 0, ["full"])["one_side"])
                if "sequence" not in case["dir"].name:
                    self.check(case, 0, ["sharded"])

    def test_each_fault_is_found_at_its_layer_with_its_cause(self):
        planted = [case for case in self.cases if case["fault"] not in (None, "jump")]
        self.assertGreaterEqual(len({case["fault"] for case in planted}), 10)
        for case in planted:
            with self.subTest(case["dir"].name):
                report = self.check(case, 1)
                self.assertEqual(
                    (report["first_faulty"], faults(report)[0]), (case["layer"], case["fault"])
                )

    def test_a_fault_in_attention_lies_between_two_layers(self):
        jumps = [case for case in self.cases if case["fault"] == "jump"]
        self.assertTrue(jumps)
        for case in jumps:
            report = self.check(case, 1)
            self.assertEqual(
                (report["jump"]["after"], report["jump"]["before"]),
                (case["layer"] + ".v", case["layer"] + ".o"),
            )

    def test_odd_layers_are_all_captured(self):
        report = self.check({"dir": self.root / "odd-layers"}, 0)
        self.assertEqual(
            [layer["name"] for layer in report["layers"]],
            ["norm", "conv", "twice", "twice#2", "offloaded", "model.linear"],
        )
        clipped = self.check({"dir": self.root / "odd-layers"}, 0, ["clipped"])
        self.assertIn("clip/total_norm", [t["name"] for t in clipped["tensors"]])
        self.assertIn("twice#2/grad_weight", [t["name"] for t in report["tensors"]])
        self.assertEqual(
            [
                layer["name"]
                for layer in self.check({"dir": self.root / "odd-layers"}, 0, ["only"])["layers"]
            ],
            ["conv"],
        )

    def test_a_gradient_that_was_freed_is_missing_and_a_sparse_one_is_read(self):
        report = self.check({"dir": self.root / "odd-layers"}, 4, ("full", "freed"))
        self.assertIn(
            "gradient of offloaded.weight could not be read", report["missing"][0]["what"]
        )
        self.assertEqual(report["coverage"]["gradients"], {"compared": 8, "total": 9})

    def test_a_hook_that_doubles_a_gradient_is_found_before_clipping(self):
        report = self.check({"dir": self.root / "odd-layers"}, 1, ("clipped", "hooked"))
        self.assertEqual(
            (report["jump"]["tensor"], report["jump"]["factor"]), ("clip/grad.conv.weight", 2)
        )


@needs_torch()
class Evidence(Case):
    @classmethod
    def setUpClass(cls):
        cls.root = make_captures(cls, "make_small_captures.py")

    def check(self, name, status):
        return self.report(
            "check", self.root / name / "full", self.root / name / "sharded", status=status
        )

    def test_a_pass_counts_what_it_compared(self):
        coverage = self.check("same", 0)["coverage"]
        self.assertEqual(coverage["modules"], {"compared": 6, "total": 6})
        self.assertEqual(coverage["gradients"], {"compared": 9, "total": 9})
        self.assertLess(coverage["sensitivity"], 0.01)

    def test_nan_or_a_factor_on_one_side_is_a_defect_before_its_layer(self):
        for name in ("nan", "scaled"):
            report = self.check(name, 1)
            self.assertEqual(
                (report.get("jump") or {}).get("before", report["first_faulty"]), "layers.2"
            )

    def test_a_gradient_on_one_side_only_is_a_defect(self):
        for name in ("detached", "frozen"):
            report = self.check(name, 1)
            self.assertIn("layers.1", [cause["layer"] for cause in report["causes"]])
            self.assertIn("no gradient reaches it", json.dumps(report["causes"]))

    def test_an_earlier_steps_grad_is_no_gradient(self):
        self.assertEqual(self.check("stale-grad", 1)["first_faulty"], "embedding")

    def test_nan_in_one_sides_final_grad_is_a_defect(self):
        self.assertEqual(
            self.check("nan-grad", 1)["causes"][0]["tensors"], ["embedding.weight.grad"]
        )

    def test_a_zeroed_row_is_not_inherited_from_earlier_rounding(self):
        self.assertEqual(self.check("rounded", 0)["verdict"], "rounding")
        self.check("zero-row", 1)

    def test_a_relu_that_flips_near_zero_is_no_jump(self):
        self.assertEqual(self.check("relu-tie", 0)["verdict"], "rounding")

    def test_gradients_that_are_all_zero_show_nothing(self):
        self.assertEqual(
            self.check("zero-gradients", 4)["missing"][0]["what"], "Every gradient is zero"
        )

    def test_a_layer_with_another_name_is_paired_by_its_values(self):
        mapping = self.check("renamed", 0)["step"]["mapping"]
        pairs = [(*each["unsharded"], *each["sharded"]) for each in mapping]
        self.assertIn(("layers.3.weight", "head.weight"), pairs)

    def test_layers_that_were_left_out_are_not_missing(self):
        self.assertEqual(self.check("only", 0)["coverage"]["modules"], {"compared": 2, "total": 2})

    def test_gradients_of_a_reentrant_checkpoint_are_compared(self):
        self.assertEqual(self.check("reentrant", 0)["coverage"]["gradients"]["compared"], 9)

    def test_compiled_code_runs_eagerly_and_so_leaves_no_pass(self):
        self.assertIn("ran eagerly", self.check("compiled", 4)["missing"][0]["what"])

    def test_a_capture_that_raised_keeps_what_it_had_and_nothing_older(self):
        report = self.check("raised", 4)
        self.assertIn("ZeroDivisionError", report["missing"][0]["what"])
        self.assertEqual([layer["name"] for layer in report["layers"]], ["layers.0", "layers.1"])
        self.assertEqual(os.listdir(self.root / "raised" / "sharded"), ["rank0.safetensors"])

    def test_a_norms_form_comes_from_its_values(self):
        for dtype in ("float32", "bfloat16"):
            report = self.report("check", self.root / f"norms-torch.{dtype}" / "full")
            kinds = [layer["kind"] for layer in report["layers"]]
            self.assertEqual(kinds, ["rmsnorm", "rmsnorm", "layernorm", "layernorm"] * 3)

    def test_a_gated_norm_is_not_held_to_a_plain_ones_formula(self):
        report = self.report("check", self.root / "gated" / "full")
        self.assertIn("also take a gate", " ".join(report["notes"]))
        self.assertEqual(report["coverage"]["modules"], {"compared": 3, "total": 4})

    def test_a_kernel_near_the_limit_is_not_blamed_on_one_side(self):
        for number in range(8):
            self.check(f"near-limit-{number}", 0)
        self.assertEqual(self.check("factor-in-noise", 1)["first_faulty"], "layers.3")

    def test_an_inaccuracy_that_both_sides_share_is_a_note(self):
        self.assertIn(
            "off in the same way in layers.1/", " ".join(self.check("shared", 0)["notes"])
        )
        self.report("check", self.root / "shared" / "full", status=1)


if __name__ == "__main__":
    main()
