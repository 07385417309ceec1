import json
import os
import pty
import re
import shlex
import socket
import unittest
from pathlib import Path

from harness import HAS_AVX2, HASWELL, SMALL, Case, faults, main, save, tensor

OPERATORS = ["column-linear", "row-linear", "layernorm", "rmsnorm", "clip", "grad-sync", "block"]
ODD_SHAPE = "--tokens 7 --in 26 --out 34 --ranks 2 --dtype fp32 --backend cpu"


class Run(Case):
    @unittest.skipUnless(HAS_AVX2, "OpenBLAS's Haswell kernels need AVX2")
    def test_a_shard_shape_takes_another_openblas_kernel(self):
        report = self.report("run column-linear", ODD_SHAPE, env=HASWELL)
        self.assertGreater(tensor(report, "output")["bitwise"]["different"], 0)
        self.assertEqual(
            (report["causes"][0]["name"], report["causes"][0]["tensor"]),
            ("gemm-algorithm", "output"),
        )

    @unittest.skipUnless(HAS_AVX2, "OpenBLAS's Haswell kernels need AVX2")
    def test_the_way_out_that_algos_gives_works(self):
        forward = self.report("algos", ODD_SHAPE, env=HASWELL)["answers"][0]
        self.assertFalse(forward["same_class"])
        for remedy in ("--algo " + forward["algo"], forward["nearby"]):
            report = self.report("run column-linear", ODD_SHAPE, remedy, env=HASWELL)
            self.assertEqual(tensor(report, "output")["verdict"], "identical")

    def test_check_agrees_with_run_on_the_files_that_it_saved(self):
        for op in OPERATORS:
            with self.subTest(op):
                ran = self.report("run", op, SMALL, "--ranks 11 --save", op)
                ranks = sorted((self.dir / op).glob("rank*"))
                checked = self.report("check", op, f"{op}/full.safetensors", *ranks)
                self.assertEqual(
                    [t["hash"] for t in checked["tensors"]], [t["hash"] for t in ran["tensors"]]
                )

    def test_inputs_come_from_a_file(self):
        save(self.dir / "x", {"input": ([1, 1, 2], [1, 2]), "weight": ([1, 2], [3, 4])})
        report = self.report("run row-linear --inputs x --ranks 2 --save out")
        self.assertEqual(
            [t["name"] for t in report["tensors"]], ["output", "grad_input", "grad_weight"]
        )
        self.shardiff(
            "compare --only output out/full.safetensors",
            save(self.dir / "y", {"output": ([1, 1], [11])}),
        )

    def test_the_exit_status_follows_fail_on(self):
        self.shardiff("run row-linear")
        self.shardiff("run row-linear --fail-on tolerance", status=1)
        self.shardiff("run row-linear --fail-on tolerance --rtol 1 --atol 1")
        self.shardiff("run row-linear --fail-on bits --rtol 1 --atol 1", status=1)
        self.shardiff("run row-linear --dtype fp32 --sharded.tf32", status=1)
        self.shardiff("run row-linear --dtype fp32 --sharded.tf32 --allow tf32")

    def test_trials_give_a_rate_and_a_seed_that_fails(self):
        flags = f"run row-linear {SMALL} --dtype fp32 --algo ordered --rtol 0 --atol 6e-7"
        trials = self.report(flags, "--trials 60")["trials"]
        self.assertTrue(
            0 < trials["interval"][0] < trials["rate"] < trials["interval"][1] < 1, trials
        )
        self.shardiff(flags, "--fail-on tolerance --seed", trials["failing_seed"], status=1)

    def test_a_remedy_does_what_it_says(self):
        for flags in ("row-linear --backend sim:h100", "rmsnorm --sharded.norm llama"):
            remedy = self.report("run", flags, SMALL)["remedies"][-1]
            report = self.report("run", flags, SMALL, remedy["flags"])
            self.assertEqual(
                {tensor(report, name)["verdict"] for name in remedy["equal"]}, {"identical"}
            )

    def test_overlap_and_threads_change_nothing(self):
        flags = "run column-linear --algo ordered --tokens 600 --in 40 --out 600"
        alone = self.report(flags, env={"SHARDIFF_THREADS": "1"})
        self.assertEqual(
            self.report(flags, "--overlap", env={"SHARDIFF_THREADS": "3"})["tensors"],
            alone["tensors"],
        )

    def test_a_sample_limits_the_judgement_but_not_the_diff(self):
        whole, sampled = (
            tensor(self.report("run row-linear", flag), "output") for flag in ("", "--sample 100")
        )
        self.assertLess(sampled["error"]["sharded"]["judged"], whole["error"]["sharded"]["judged"])
        self.assertEqual(sampled["bitwise"], whole["bitwise"])
        self.assertEqual(
            faults(self.report("run row-linear --sample 100 --inject wrong-scale", status=1)),
            ["wrong-scale"],
        )

    def test_a_flag_that_nothing_reads_is_accepted_with_a_warning(self):
        self.assertIn("--hidden changed nothing", self.report("run clip --hidden 8")["notes"][-1])
        self.shardiff("run row-linear --ranks 2 --save saved")
        for command, warning in (
            ("run row-linear --hidden 4096", "the sizes of row-linear are --tokens, --in"),
            ("run row-linear --sharded.norm apex", "row-linear has no use for that"),
            ("run row-linear --k-block 8", "the cpu backend has no use for that"),
            ("check row-linear saved/full.safetensors --eps 0.1", "--eps changed nothing"),
        ):
            self.assertIn(warning, self.shardiff(command).stderr)
        self.assertFalse(self.shardiff("run layernorm --hidden 64 --norm apex").stderr)

    def test_narrow_split_k_is_pointed_out(self):
        self.assertIn(
            "partial sums in 16 bits",
            " ".join(self.report("run row-linear --split-k 2 --split-scheme in-place")["notes"]),
        )

    def test_shrinking_ends_in_a_command_that_fails(self):
        report = self.report("run row-linear --inject bias-per-rank --shrink", status=1)
        self.assertEqual([report["config"][key] for key in ("tokens", "ranks")], [1, 2])
        command = report["shrunk"]["command"].removeprefix("shardiff")
        self.assertEqual(faults(self.report(command, status=1)), ["bias-per-rank"])

    def test_a_report_names_no_host_user_or_home(self):
        home = self.dir / "home" / "quentin"
        home.mkdir(parents=True)
        given = save(home / "x", {"input": ([1, 2], [1, 2]), "weight": ([1, 2], [3, 4])})
        env = {"HOME": str(home), "USER": "quentin", "API_TOKEN": "hunter2"}
        text = json.dumps(self.report("run row-linear --inputs", given, f"--save={home}", env=env))
        for private in ("quentin", "hunter2", self.dir.name, f'"{socket.gethostname()}"'):
            self.assertNotIn(private, text)

    def test_text_fits_a_screen_and_has_colour_only_on_a_terminal(self):
        for op in OPERATORS:
            text = self.shardiff("run", op).stdout
            self.assertLessEqual(text.count("\n"), 36, text)
            self.assertNotIn("\033", text)
        for no_colour, coloured in (("", True), ("1", False)):
            reader, terminal = pty.openpty()
            self.shardiff("run clip", stdout=terminal, env={"NO_COLOR": no_colour, "TERM": "xterm"})
            self.assertEqual(b"\033" in os.read(reader, 4096), coloured)
            os.close(reader), os.close(terminal)

    def test_every_command_has_help_with_examples_that_it_accepts(self):
        commands = re.findall(r"^  ([a-z-]+)  ", self.shardiff("--help").stdout, re.MULTILINE)
        self.assertEqual(len(commands), 12)
        for command in commands:
            text = self.shardiff(command, "--help").stdout
            examples = re.findall(
                rf"^  (?:eval ...)?shardiff ({command}\b[^>)\n]*)", text, re.MULTILINE
            )
            self.assertTrue(examples, command)
            for example in examples:
                # The files that examples name are not here, and nor is a GPU.
                arguments = shlex.split(example.replace("node*", "node1 node2"))
                if arguments[0] == "run":
                    arguments += ["--tokens", "2"]
                done = self.shardiff(*map(Path, arguments), status=None)
                if done.returncode == 2:
                    self.assertRegex(done.stderr, "No such file|is not a folder|has no rank0")

    def test_doctor_checks_every_backend(self):
        checks = {check["name"]: check["status"] for check in self.report("doctor")["checks"]}
        self.assertEqual((checks["cpu"], checks["sim:h100"]), ("ok", "ok"))


if __name__ == "__main__":
    main()
