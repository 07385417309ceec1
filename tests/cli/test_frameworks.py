"""Training steps in DeepSpeed, megatron-core and Accelerate: tests/torch/frameworks."""

from captured_jobs import CapturedJobs
from harness import main, make_captures, needs_packages


@needs_packages("deepspeed", "megatron", "accelerate")
class Frameworks(CapturedJobs):
    @classmethod
    def setUpClass(cls):
        cls.root = make_captures(cls, "run_jobs.py", "--jobs", "frameworks")

    def test_every_case_gets_its_verdict_place_and_cause(self):
        self.assert_every_answer(30)


if __name__ == "__main__":
    main()
