"""What the tests of captured jobs have in common. tests/torch/run_jobs.py makes the captures."""

import json
import re
from fnmatch import fnmatchcase

from harness import MANIFEST, ROOT, VALIDATOR, Case, faults, manifest_of

SCREEN_LINES = 32


def first_line(report):
    frame = report["source"][0]
    return (ROOT / "tests" / "torch" / frame["file"]).read_text().splitlines()[frame["line"] - 1]


def sensitivity_of_twins(report):
    """A kernel with a wide form is the weakest link of the stated one."""
    if not any("come from wide forms" in note for note in report["notes"]):
        return report["coverage"]["sensitivity"]
    # A tiny recurrent layer has too few results in bf16 to show a factor of 0.1%.
    is_recurrent = any("rnn" in note for note in report["notes"])
    assert report["coverage"]["sensitivity"] <= (2**-7 if is_recurrent else 1e-3)
    return max(each["limit"] for each in report["step"]["results"] if each["kind"] == "gradient")


class CapturedJobs(Case):
    root = None

    def folder_of(self, case):
        return next(self.root.glob(f"{case}-*")).name

    def sides(self, name):
        return self.root / name / "full", self.root / name / "sharded"

    def check(self, name, *flags, status=None):
        return self.report("check", *self.sides(name), *flags, status=status)

    def cases(self, fewest):
        """Each case's name, and the answer that it should get."""
        paths = sorted(self.root.glob("*/case.json"))
        self.assertGreaterEqual(len(paths), fewest)
        return [(path.parent.name, json.loads(path.read_text())) for path in paths]

    def assert_every_answer(self, fewest):
        for name, want in self.cases(fewest):
            with self.subTest(name):
                self.assertFalse(want["crashed"])
                text = self.shardiff(
                    "check", *self.sides(name), "--json r.json", status=None
                ).stdout
                report = json.loads((self.dir / "r.json").read_text())
                # The layers' entries are slow to validate, and other tests do.
                VALIDATOR.validate(report | {"tensors": report["tensors"][:3]})
                self.assert_answer(report, want)
                if "passes_with" in want:
                    self.check(name, want["passes_with"], status=0)
                if "alone" in want:
                    alone = self.report("check", self.sides(name)[1], status=1)
                    VALIDATOR.validate(alone)
                    self.assertEqual(faults(alone), [want["cause"]])
                if name.endswith("-ok-float32"):
                    MANIFEST.validate(manifest_of(self.sides(name)[1] / "rank0.safetensors"))
                self.assertLessEqual(len(text.splitlines()), SCREEN_LINES, text)
                is_one_tensor = want.get("place") != "clip"  # which scales every gradient
                if "says" in want and is_one_tensor and "difference" in report["step"]["fault"]:
                    tensor = re.escape(report["step"]["fault"]["tensor"].removesuffix(".grad"))
                    self.assertRegex(text, rf"(?m)^(> )?{tensor} ", "its table lacks that tensor")

    def assert_answer(self, report, want):
        fault = report["step"]["fault"]
        said = (report["first_faulty"], fault, report.get("missing"), report["causes"][:1])
        self.assertIn(report["verdict"], want["verdicts"], said)
        if "place" in want:
            self.assertTrue(fnmatchcase(report["first_faulty"], want["place"]), said)
        if want.get("cause"):
            self.assertEqual(set(faults(report)), {want["cause"]}, said)
        if want.get("unnamed"):
            self.assertEqual(faults(report), [], said)
        if "says" in want:
            self.assertIn(want["says"], report["causes"][0]["evidence"])
        for key in want.keys() & {"rows", "ranks"}:
            self.assertEqual(fault[key], want[key])
        if "line" in want:
            self.assertIn(want["line"], first_line(report), report["source"])
        if "missing" in want:
            self.assertIn(want["missing"], report["missing"][0]["what"])
        if "also" in want:
            self.assertIn(want["also"], report["missing"][1]["what"])
        if "sensitivity" in want:
            coverage = report["coverage"]
            self.assertLess(sensitivity_of_twins(report), want["sensitivity"], report["notes"])
            for kind in ("parameters", "gradients", "updates"):
                self.assertEqual(coverage[kind]["compared"], coverage[kind]["total"])
        if "note" in want:
            self.assertIn(want["note"], " ".join(report["notes"]))
        if "lost" in want:
            self.assertEqual(report["step"]["lost_twins"][0]["modules"], ["1"])
            self.assertIn("rounding entered the twins", " ".join(report["notes"]))
