"""One model, two implementations: the jobs in tests/torch/implementations."""

from captured_jobs import CapturedJobs
from harness import main, make_captures, needs_torch


@needs_torch()
class Implementations(CapturedJobs):
    @classmethod
    def setUpClass(cls):
        cls.root = make_captures(cls, "run_jobs.py", "--jobs", "implementations")

    def step_of(self, case):
        return self.check(self.folder_of(case))["step"]

    def test_every_case_gets_its_verdict_place_and_cause(self):
        self.assert_every_answer(48)

    def test_the_mapping_says_how_each_weight_is_laid_out(self):
        mapping = self.step_of("engine_with_experts-ok")["mapping"]
        found = {each["sharded"][0]: (each["unsharded"], set(each["how"])) for each in mapping}
        names, how = found["stages.1.inward.weight"]
        self.assertEqual(names, [f"blocks.1.attention.{each}.weight" for each in "qkv"])
        self.assertEqual(how, {"fused", "transposed", "interleaved"})
        self.assertEqual(found["stages.0.narrow.weight"][1], {"fused", "transposed", "stacked"})
        self.assertEqual(found["out.weight"], (["head.weight"], {"transposed", "padded"}))
        self.assertEqual(found["stages.1.between.scale"], (["blocks.1.second.weight"], {"by-use"}))

    def test_samples_are_compared_until_they_part(self):
        self.assertEqual(self.step_of("engine-ok")["tokens"]["results"], 9)
        tokens = self.step_of("engine-ok_samples_part")["tokens"]
        self.assertEqual((tokens["results"], tokens["only_sharded"]), (8, 1))

    def test_samplers_that_part_at_once_are_said_to_have_only_their_prompts_compared(self):
        notes = self.check(self.folder_of("engine_results-ok_both_sample_other_tokens"))["notes"]
        self.assertIn("only the prompts", " ".join(notes))

    def test_a_fault_has_a_line_on_each_side(self):
        source = self.check(self.folder_of("engine-halves_rotated"))["source"]
        first = {each["side"]: each["function"] for each in reversed(source)}
        self.assertEqual(first, {"sharded": "Stage.forward", "unsharded": "Attention.forward"})

    def test_what_is_no_fault_is_named(self):
        causes = self.check(self.folder_of("engine-ok_table"))["causes"]
        self.assertIn("rounded-table", [each["name"] for each in causes])
        for case, words in (
            ("ok_drawn_at_a_temperature", "temperature is 1 on the unsharded side, and 0.7"),
            ("prefix", "cached before the capture"),
            ("ok_trainer", "Only the unsharded side trains"),
        ):
            self.assertIn(words, " ".join(self.check(self.folder_of(f"engine-{case}"))["notes"]))


if __name__ == "__main__":
    main()
