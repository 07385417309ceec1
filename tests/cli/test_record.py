"""`python -m shardiff record` on the scripts in tests/torch/scripts."""

import shutil
from pathlib import Path

from harness import ROOT, Case, faults, main, needs_packages, needs_torch

SCRIPTS = ROOT / "tests" / "torch" / "scripts"
LOOP = SCRIPTS / "data_parallel.py"
PIPELINE = SCRIPTS / "pipeline.py"
# With no optimizer, nothing says that these two modules are one model.
TWO_PARTS = """
import torch
torch.manual_seed(0)
first, second = torch.nn.Linear(4, 8), torch.nn.Linear(8, 2)
second(first(torch.randn(3, 4))).square().sum().backward()
"""


class Recording(Case):
    def record(self, *arguments, **options):
        return self.python("-m shardiff record", *arguments, **options)

    def assert_passes_in_full(self, steps):
        report = self.report("check full sharded")
        coverage = report["coverage"]
        self.assertLess(coverage["sensitivity"], 1e-6, report["notes"])
        self.assertEqual(coverage["updates"]["compared"], steps * coverage["parameters"]["total"])


@needs_torch()
class Scripts(Recording):
    def test_a_loop_is_ended_after_its_steps_and_judged(self):
        done = self.record("full --steps 2", LOOP, "--steps 9")
        self.assertEqual(done.stdout, "finished step 1\nfinished step 2\n")
        self.assertIn("captured Net: 7 modules, 2 optimizer steps.", done.stderr)
        size = (self.dir / "full" / "rank0.safetensors").stat().st_size
        self.assertIn(f"full has {size / 1e6:.2g} MB from 1 rank.", done.stderr)

        done = self.record("--steps 2 sharded", LOOP, ranks=2)
        self.assertEqual(done.stderr.count("MB from 2 ranks."), 1, done.stderr)
        self.assert_passes_in_full(steps=2)

        done = self.record("sharded --steps 2 --compact", LOOP, "--sum-losses --steps 1", ranks=2)
        self.assertIn("1 optimizer step (the script ended before step 2)", done.stderr)
        self.assertEqual(faults(self.report("check full sharded", status=1)), ["wrong-scale"])

    def test_it_goes_on_until_every_weight_has_been_tested(self):
        script = SCRIPTS / "slow_start.py"
        self.assertIn("4 optimizer steps", self.record("full", script).stderr)
        self.record("sharded", script, ranks=2)
        self.assertEqual(self.report("check full sharded")["verdict"], "rounding")

        self.record("sharded", script, "--a-not-reduced", ranks=2)
        report = self.report("check full sharded", status=1)
        self.assertEqual((report["first_faulty"], faults(report)), ("a", ["missing-reduction"]))

        self.record("short --steps 1", script)
        missing = self.report("check short short", status=4)["missing"]
        for each, words in zip(
            missing, ("no update", "began as zero", "did not step"), strict=True
        ):
            self.assertIn(words, each["what"])

    def test_a_script_that_fails_shows_its_own_error_and_never_passes(self):
        done = self.record("full", LOOP, "--fail-at 0", status=1)
        self.assertIn("ValueError: the script's own error", done.stderr)
        self.assertNotIn("runpy", done.stderr)
        report = self.report("check full full", status=4)
        self.assertIn("ValueError", report["missing"][0]["what"])

    def test_ranks_that_the_script_spawns_as_pipeline_stages(self):
        self.record("full", PIPELINE, "1")
        done = self.record("sharded", PIPELINE, "2 --barrier --slow-log")
        said = [line for line in done.stderr.splitlines() if line.startswith("shardiff:")]
        self.assertEqual(len(said), 2, done.stderr)
        self.assertIn("captured Net: 6 modules, 2 optimizer steps.", said[0])
        self.assertIn("from 2 ranks", said[1])
        # Only the second stage has a bias that begins as zero, and the first waits for it.
        self.assert_passes_in_full(steps=2)

    def test_an_error_in_a_stage_that_has_saved_is_shown_if_the_next_one_needed_it(self):
        done = self.record("sharded", PIPELINE, "2 --fail-at 1", ranks=2, status=1)
        self.assertIn("ValueError: the script's own error", done.stderr)

    def test_a_module_outside_a_guessed_model_leaves_no_pass(self):
        (self.dir / "parts.py").write_text(TWO_PARTS)
        done = self.record("full -m parts")
        self.assertIn("forward and backward, with no optimizer step", done.stderr)
        self.assertIn("Linear", self.report("check full full", status=4)["missing"][0]["what"])

    def test_nothing_captured_is_an_error_and_leaves_no_earlier_capture(self):
        shutil.copytree(ROOT / "tests" / "data" / "capture-2" / "full", self.dir / "full")
        done = self.record("full --model Llama", LOOP, "--steps 1", status=2)
        self.assertIn("no module of the class Llama ran. The script called Net", done.stderr)
        self.refuses("has no rank0.safetensors", "check full full")

    def test_mistakes_in_the_command_are_named(self):
        for arguments, reason in (
            (["full"], "SCRIPT is missing"),
            (["full absent.py"], "there is no script 'absent.py'"),
            (["full torchrun", LOOP], "torchrun --nproc-per-node 2 -m shardiff record"),
            ([LOOP, "full"], "is a file. Give a folder for the capture before the script"),
            ([LOOP, "--fail-at 0"], "is a file. Give a folder"),
            (["full --steps 0", LOOP], "1 or more, not '0'"),
            (["full --rename blocks", LOOP], "give OLD=NEW"),
        ):
            self.assertIn(reason, self.record(*arguments, status=2).stderr)
        self.assertEqual(list(self.dir.iterdir()), [])
        self.refuses("python -m shardiff record full train.py", "record full train.py")

    def test_assert_same_says_that_it_takes_no_tensors(self):
        call = Path("import shardiff; shardiff.assert_same([1.0], [1.0])")
        self.assertIn("takes the folders", self.python("-c", call, status=1).stderr)

    def test_other_commands_are_the_binarys_and_need_no_torch(self):
        self.assertEqual(
            self.python("-m shardiff --version").stdout, self.shardiff("--version").stdout
        )
        self.python("-c", Path("import shardiff, sys; assert 'torch' not in sys.modules"))


@needs_packages("torch", "accelerate", "transformers")
class Trainers(Recording):
    def test_accelerate(self):
        self.record("full --steps 2", SCRIPTS / "accelerated.py")
        self.record("sharded --steps 2", SCRIPTS / "accelerated.py", ranks=2)
        self.assert_passes_in_full(steps=2)

    def test_the_trainer_of_transformers(self):
        self.record("full", SCRIPTS / "trainer.py")
        self.record("sharded", SCRIPTS / "trainer.py", ranks=2)
        self.assert_passes_in_full(steps=1)
        self.record("sharded", SCRIPTS / "trainer.py", "--mean-of-means", ranks=2)
        self.assertEqual(faults(self.report("check full sharded", status=1)), ["token-weights"])


@needs_packages("torch", "pytest")
class AssertSame(Case):
    def test_every_rank_gets_the_short_report_and_no_traceback_of_ours(self):
        shutil.copy(SCRIPTS / "tiny.py", self.dir)
        shutil.copy(SCRIPTS / "in_pytest.py", self.dir)
        done = self.python("in_pytest.py", ranks=2)
        for rank in range(2):
            printed = (self.dir / f"pytest{rank}.txt").read_text()
            self.assertIn("1 failed, 1 passed", printed, done.stderr)
            self.assertIn("AssertionError: DEFECT", printed)
            self.assertIn("missing-reduction", printed)
            self.assertNotIn("binary.py", printed)


if __name__ == "__main__":
    main()
