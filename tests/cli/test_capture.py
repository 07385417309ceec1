"""Captures of real PyTorch ranks, which tests/torch/make_captures.py writes."""

import json
import os
import subprocess
import tempfile
import unittest
from pathlib import Path

from harness import ROOT, Case, faults, main

PYTHON = os.environ.get("SHARDIFF_TORCH_PYTHON", "python3")
HAS_TORCH = (
    subprocess.run([PYTHON, "-c", "import safetensors, torch"], capture_output=True).returncode == 0
)


@unittest.skipUnless(HAS_TORCH, "PyTorch with safetensors is missing: set SHARDIFF_TORCH_PYTHON")
class Captures(Case):
    @classmethod
    def setUpClass(cls):
        folder = tempfile.TemporaryDirectory()
        cls.addClassCleanup(folder.cleanup)
        cls.root = Path(folder.name)
        env = os.environ | {"PYTHONPATH": str(ROOT / "python")}
        subprocess.run(
            [PYTHON, ROOT / "tests" / "torch" / "make_captures.py", cls.root], check=True, env=env
        )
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

    def test_gradients_that_were_freed_or_made_sparse_are_left_alone(self):
        self.check({"dir": self.root / "odd-layers"}, 0, ("full", "freed"))

    def test_a_hook_that_doubles_a_gradient_is_noted_and_found_before_clipping(self):
        report = self.check({"dir": self.root / "odd-layers"}, 1, ("clipped", "hooked"))
        self.assertEqual(
            (report["jump"]["tensor"], report["jump"]["factor"]), ("clip/grad.conv.weight", 2)
        )
        self.assertIn("The final .grad of conv.weight", " ".join(report["notes"]))


if __name__ == "__main__":
    main()
