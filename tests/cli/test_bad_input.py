import math
import os
import resource
import signal
import time
import unittest

from harness import FILES, SANITIZED, SMALL, Case, main, save


def limited(which, amount):
    return lambda: resource.setrlimit(which, (amount, amount))


class BadInput(Case):
    def test_bad_usage_gets_one_line_that_names_the_cause(self):
        for command, reason in {
            "": "no command",
            "rnu": "Did you mean 'run'?",
            "run": "usage:",
            "run row-liner": "Did you mean 'row-linear'?",
            "run clip --rank 2": "Did you mean '--ranks'?",
            "run row-linear --tokens 0": "--tokens: it must be at least 1",
            "run row-linear --in -5": "--in: it must be at least 1",
            "run row-linear --dtype fp17": "unknown dtype 'fp17'",
            "run row-linear --ranks 1025": "the limit is 1024",
            "run row-linear --in 1e7 --out 1e7": "of memory",
            "run clip --elements 1e15": "of memory",
            "run row-linear --backend tpu": "unknown backend",
            "run row-linear --backend sim:h900": "no such simulated GPU",
            "run row-linear --dtype fp16 --scale 1e6": "lower --scale",
            "run clip --inject bias-per-rank": "--inject takes",
            "run clip --json missing/report.json": "cannot write missing/report.json",
            "run missing.json": "cannot read missing.json",
            "run grad-sync --shard-size 3": "must divide",
            "check clip --norms 1 2": "needs --ranks and --dtype",
            "sweep clip": "needs --dir",
        }.items():
            self.refuses(reason, command)

    def test_every_command_refuses_empty_truncated_and_oversized_files(self):
        (self.dir / "empty").touch()
        with open(self.dir / "huge", "wb") as huge:
            huge.truncate(200_000_000)
        for name in (
            "fp32.safetensors",
            "c-order.npy",
            "deflated.npz",
            "bare-tensor.pt",
            "index.json",
        ):
            (self.dir / name).write_bytes((FILES / name).read_bytes()[:-40])
        for path in sorted(self.dir.iterdir()):
            for command in (
                "compare {0} {0}",
                "check clip {0} {0}",
                "run clip --inputs {0}",
                "run ./{0}",
                "show {0}",
                "replay {0}",
                "diff {0} {0}",
                "sweep ./{0} --dir out",
                "algos --log {0}",
            ):
                self.refuses(path.name, command.format(path.name))

    def test_one_rank_and_more_ranks_than_rows(self):
        for op in (
            "column-linear",
            "row-linear --sequence-parallel",
            "layernorm",
            "rmsnorm --split hidden",
            "clip",
            "grad-sync",
            "block",
        ):
            self.assertIn(
                self.report("run", op, SMALL, "--ranks 100")["verdict"], ("identical", "rounding")
            )
            self.assertEqual(self.report("run", op, SMALL, "--ranks 1")["verdict"], "identical")

    def test_nan_and_infinite_operands_are_not_judged_and_it_says_so(self):
        for special in (math.nan, math.inf):
            x = ([2, 2], [special, 1, 2, 3])
            for op, tensors in {
                "row-linear": {"input": x, "weight": ([1, 2], [3, 4])},
                "layernorm": {"input": x, "weight": ([2], [3, 4])},
                "clip": {"grad.w": x},
            }.items():
                report = self.report("run", op, "--ranks 2 --inputs", save(self.dir / "x", tensors))
                self.assertIn("could not be judged", " ".join(report["notes"]))

    def test_a_full_disk_leaves_the_old_report(self):
        (self.dir / "report.json").write_text("old")
        self.refuses(
            "cannot write report.json",
            "run row-linear --json report.json",
            preexec_fn=limited(resource.RLIMIT_FSIZE, 1000),
        )
        self.assertEqual(
            [(p.name, p.read_text()) for p in self.dir.iterdir()], [("report.json", "old")]
        )
        self.refuses("No space left", "run clip --json /dev/full")

    def test_a_report_does_not_replace_an_input(self):
        self.refuses(
            "would overwrite", "compare a a --json", save(self.dir / "a", {"x": ([1], [1])})
        )

    def test_a_closed_pipe_gets_a_message(self):
        reader, writer = os.pipe()
        os.close(reader)
        self.refuses("Broken pipe", "run clip", stdout=writer)
        os.close(writer)

    def test_ctrl_c_leaves_no_file(self):
        def allow_interrupts():
            signal.signal(signal.SIGINT, signal.SIG_DFL)

        with self.start(
            "run clip --trials 1e6 --json report.json", preexec_fn=allow_interrupts
        ) as process:
            while not any(self.dir.iterdir()) and process.poll() is None:
                time.sleep(0.01)
            time.sleep(0.05)
            process.send_signal(signal.SIGINT)
            self.assertIn("interrupted", process.communicate(timeout=60)[1])
        self.assertEqual((process.returncode, list(self.dir.iterdir())), (-signal.SIGINT, []))

    @unittest.skipIf(SANITIZED, "a sanitizer needs terabytes of address space")
    def test_a_memory_cap_gives_a_result_or_a_message(self):
        self.refuses(
            "of memory",
            "run row-linear --in 2e4 --out 2e4",
            preexec_fn=limited(resource.RLIMIT_AS, 2 << 30),
        )
        for megabytes in (300, 400, 500, 700, 1000):
            done = self.shardiff(
                "run row-linear --in 2048 --out 2048 --remedies never",
                status=None,
                env={"OPENBLAS_NUM_THREADS": "1"},
                preexec_fn=limited(resource.RLIMIT_AS, megabytes << 20),
            )
            self.assertTrue(
                done.returncode == 0 or (done.returncode == 2 and "memory" in done.stderr), done
            )


if __name__ == "__main__":
    main()
