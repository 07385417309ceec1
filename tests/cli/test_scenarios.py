"""The five public failures in configs/."""

import json

from harness import ROOT, VALIDATOR, Case, faults, main, tensor


class Scenarios(Case):
    def cases(self, name, status, flags=""):
        lines = self.shardiff(
            "run", ROOT / "configs" / f"{name}.json", flags, "--json -", status=status
        ).stdout.splitlines()
        reports = [json.loads(line) for line in lines]
        for report in reports:
            VALIDATOR.validate(report)
        return reports

    def test_nanotron(self):
        small, large, tf32, tensor_parallel, pipeline, tied = self.cases("nanotron-clip", 1)
        for report in (small, large, tensor_parallel, pipeline):
            self.assertEqual(report["trials"]["faulty"], 0)
            self.assertLess(report["trials"]["rate"], 0.02)
        self.assertEqual(
            (faults(tf32), tf32["trials"]["failed"]), (["low-precision-operands"], 1000)
        )
        self.assertGreater(tied["trials"]["rate"], 0.1)

    def test_deepspeed(self):
        reports = self.cases("deepspeed-mics", 1)
        self.assertEqual(
            [faults(report) for report in reports], [[], [], [], ["shard-order"], ["double-count"]]
        )
        self.assertEqual([report["verdict"] for report in reports[:3]], ["rounding"] * 3)
        self.assertEqual(tensor(reports[1], "flat.grad.weight")["verdict"], "rounding")
        self.assertIn("0, 2, 1, 3", reports[3]["causes"][0]["evidence"])

    def test_colossalai(self):
        half, brain = self.cases("colossalai-blip2", 1)
        source = half["causes"][0]
        self.assertEqual(
            (half["verdict"], source["tensor"], source["side"]),
            ("overflow", "norm.grad_input", "both"),
        )
        self.assertEqual(tensor(half, "up.grad_weight")["tolerance"]["max_abs"], "nan")
        self.assertEqual((brain["verdict"], brain["first_different"]), ("rounding", "norm"))
        self.assertEqual(tensor(brain, "norm.output")["bitwise"]["different"], 1)
        logits = tensor(brain, "head.output")
        self.assertTrue(
            0.1 < logits["bitwise"]["different"] / logits["shape"][1] <= 1, logits["bitwise"]
        )
        self.assertEqual(
            logits["bitwise"]["first_at"][0], tensor(brain, "norm.output")["bitwise"]["first_at"][0]
        )

    def test_apex(self):
        def rates(flags):
            return [r["trials"]["rate"] for r in self.cases("apex-column-linear", 0, flags)]

        # How often it fails depends on the core's order of additions. That it fails does not.
        own = rates("")
        self.assertEqual(own[0], 0)
        self.assertGreater(min(own[2:]), 0.01)
        ordered = rates("--algo ordered")
        self.assertEqual(ordered, sorted(ordered))
        self.assertGreater(ordered[-1], 0.5)

    def test_accelerate(self):
        report = self.report("run", ROOT / "configs" / "accelerate-tied-weights.json", status=1)
        self.assertEqual(faults(report), ["aliased-weight"])
        self.assertIsNone(tensor(report, "output")["suggested"])


if __name__ == "__main__":
    main()
