"""`shardiff verify` on the scripts in tests/torch/scripts. The answers are model-labelled."""

import json
import shlex
import shutil
import signal
import socket
import subprocess
import time
from pathlib import Path

from harness import (
    MANIFEST,
    ROOT,
    SHARDIFF,
    TORCH_PYTHON,
    VALIDATOR,
    WITHOUT_PERTURBING,
    Case,
    faults,
    main,
    manifest_of,
    needs_torch,
    save,
)

SCRIPTS = ROOT / "tests" / "torch" / "scripts"
TORCHRUN = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"


def command(script, case, ranks=2):
    launcher = TORCHRUN.split() if ranks > 1 else []
    return [*map(Path, (TORCH_PYTHON, *launcher)), SCRIPTS / "unseeded" / f"{script}.py", case]


def for_shell(words):
    return Path(shlex.join(map(str, words)))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def adjusted(report):
    return {each["what"]: each["detail"] for each in report["adjusted"]}


class Verifying(Case):
    def setUp(self):
        super().setUp()
        self.env |= WITHOUT_PERTURBING | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}

    def verify(self, words, *flags, status=0):
        done = self.shardiff("verify --dir runs --json -", *flags, "--", *words, status=status)
        report = json.loads(done.stdout)
        VALIDATOR.validate(report)
        self.assertEqual(
            sorted(p.name for p in (self.dir / "runs").iterdir()), ["candidate", "reference"]
        )
        if status == 0:
            self.assertLess(report["coverage"]["sensitivity"], 1e-6)
        return report

    def assert_fault(self, script, case, cause, line=None):
        with self.subTest(case):
            report = self.verify(command(script, case), status=1)
            self.assertEqual(faults(report), [cause], report["step"]["fault"])
            if line is not None:
                lines = (SCRIPTS / "unseeded" / f"{script}.py").read_text().splitlines()
                self.assertIn(line, lines[report["source"][0]["line"] - 1])


@needs_torch()
class Following(Verifying):
    def test_padded_and_masked_batches_from_a_worker(self):
        report = self.verify([*command("masked_words", "ok"), "--token=secret"])
        self.assertEqual(set(adjusted(report)), {"seeds", "dropout", "samples", "learning-rate"})
        self.assertIn(
            "0.02 in step 1. By itself it would have had 0.01", adjusted(report)["learning-rate"]
        )
        self.assertNotIn("secret", json.dumps(report))
        for side in ("candidate", "reference"):
            MANIFEST.validate(manifest_of(self.dir / "runs" / side / "rank0.safetensors"))
        again = self.report(*report["argv"])
        self.assertEqual((again["step"], again["adjusted"]), (report["step"], report["adjusted"]))

    def test_a_collator_that_gives_a_sample_two_rows(self):
        self.verify(command("masked_words", "pairs"))

    def test_samples_and_rates_hide_no_fault(self):
        self.assert_fault("masked_words", "same_samples", "duplicate-data")
        self.assert_fault("masked_words", "rate_by_rank", "wrong-update")

    def test_draws_are_taken_together_or_in_turn(self):
        for case in ("ok", "divided"):
            self.assertIn(
                "noisy_rows.py", adjusted(self.verify(command("noisy_rows", case)))["draws"]
            )

    def test_a_batch_that_is_broadcast_counts_once(self):
        self.verify(command("shared_batch", "ok"))
        self.verify(command("shared_batch", "own_targets"), status=1)

    def test_draws_hide_no_fault(self):
        self.assert_fault("noisy_rows", "same_noise", "duplicate-data", "randn_like")

    def test_a_loss_that_grows_with_the_batch_is_told_from_one_that_is_divided_twice(self):
        report = self.verify(command("noisy_rows", "by_the_flags_size"), status=4)
        self.assertIn("no mean over the samples", report["missing"][0]["what"])
        self.assert_fault("noisy_rows", "divided_twice", "wrong-scale")

    def test_batches_from_a_scripts_own_reader(self):
        for script, case in (("token_file", "ok"), ("noisy_rows", "in_order")):
            self.assertIn(script, adjusted(self.verify(command(script, case)))["samples"])
        self.verify(command("token_file", "weights_from_numpy"))

    def test_a_reader_hides_no_fault(self):
        self.assert_fault("token_file", "same_offset", "duplicate-data")
        self.assert_fault("token_file", "some_labels_ignored", "token-weights")

    def test_data_that_cannot_be_followed_is_named(self):
        missing = self.verify(command("token_file", "other_lengths"), status=4)["missing"]
        self.assertIn("token_file.py:", missing[-1]["what"])
        self.assertIn("--reference", missing[-1]["remedy"])

    def test_drawn_weights_in_fsdps_flat_shards(self):
        self.assertIn("weights", adjusted(self.verify(command("token_file", "fsdp"))))

    def test_after_skipped_steps_the_reference_takes_the_weights_that_were_drawn(self):
        self.assertIn("weights", adjusted(self.verify(command("noisy_rows", "ok"), "--skip 2")))

    def test_batch_norm_is_named_and_can_be_allowed(self):
        self.assert_fault("noisy_rows", "batch_norm", "local-statistics")
        report = self.verify(command("noisy_rows", "batch_norm"), "--allow local-statistics")
        self.assertIn("batch-norm", adjusted(report))

    def test_drawn_shards_reach_the_master_weights_and_the_average(self):
        report = self.verify(command("own_shards", "ok"))
        self.assertIn("took 2 weights", adjusted(report)["weights"])
        self.assertIn("1.up.average", [each["name"] for each in report["step"]["results"]])

    def test_weights_hide_no_fault(self):
        self.assert_fault("own_shards", "own_fan_in", "inputs-differ")
        self.assert_fault("own_shards", "same_shards", "duplicate-shard")
        self.assert_fault("own_shards", "not_loaded", "inputs-differ")
        self.assert_fault("own_shards", "not_broadcast", "replicas-disagree")

    def test_leaving_dropout_out_hides_no_fault(self):
        self.assert_fault("own_shards", "masks_by_rank", "replicas-disagree", "F.dropout")
        self.assert_fault("own_shards", "masks_not_kept", "replicas-disagree", "F.dropout")
        self.assert_fault("own_shards", "other_dropout", "inputs-differ", "F.dropout")


@needs_torch()
class OneRank(Verifying):
    def test_a_command_against_itself(self):
        (self.dir / "sitecustomize.py").write_text("open('customized', 'w').close()")
        self.env["PYTHONPATH"] = str(self.dir)
        self.assertEqual(self.verify(command("one_rank", "ok", 1))["verdict"], "identical")
        self.assertTrue((self.dir / "customized").exists())
        self.assertFalse((self.dir / "ending").exists())

        report = self.verify(command("one_rank", "any_order", 1))
        self.assertEqual(report["causes"][0]["name"], "nondeterministic")
        lines = (SCRIPTS / "unseeded" / "one_rank.py").read_text().splitlines()
        self.assertIn("sorted(range(64)", lines[report["source"][0]["line"] - 1])

    def test_a_resumed_run(self):
        flags = "--reference-skip 3 --reference", for_shell(command("one_rank", "saves", 1))
        self.assertEqual(
            self.verify(command("one_rank", "resumed", 1), *flags)["verdict"], "identical"
        )
        report = self.verify(command("one_rank", "resumed_from_the_first_row", 1), *flags, status=1)
        self.assertEqual(faults(report), ["inputs-differ"])

    def test_from_python(self):
        words = [str(word) for word in command("one_rank", "ok", 1)]
        call = Path(f"import shardiff; print(shardiff.verify({words!r}, '--compact')['verdict'])")
        self.assertEqual(self.python("-c", call).stdout, "identical\n")


@needs_torch()
class Launchers(Verifying):
    def test_a_shell_script_with_two_nodes_runs_no_further(self):
        node = [
            TORCH_PYTHON,
            *["-m", "torch.distributed.run", "--nnodes", "2", "--master-addr", "127.0.0.1"],
        ]
        node += ["--master-port", free_port(), "--node-rank"]
        script = command("noisy_rows", "ok", 1)[1:]
        first, second = (for_shell([*node, number, *script]) for number in (0, 1))
        (self.dir / "job.sh").write_text(f"{second} &\n{first}\ntouch uploaded\n")
        self.verify(["sh", "job.sh"])
        self.assertFalse((self.dir / "uploaded").exists())

    def test_mpirun(self):
        if shutil.which("mpirun") is None:
            self.skipTest("it needs mpirun")
        self.env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        launcher = "mpirun --allow-run-as-root --oversubscribe --mca btl self -n 2"
        self.verify([launcher, *command("noisy_rows", "ok", 1)])

    def test_a_reference_does_not_wait_for_ranks_that_never_come(self):
        report = self.verify(command("noisy_rows", "always_two_ranks"), status=4)
        self.assertIn("in one process, the script failed", report["missing"][0]["what"])

    def test_a_script_that_spawns_its_ranks_needs_a_reference(self):
        pipeline = [Path(TORCH_PYTHON), SCRIPTS / "pipeline.py"]
        report = self.verify([*pipeline, "2"], status=4)
        self.assertIn("--reference", report["missing"][0]["remedy"])
        self.verify([*pipeline, "2"], "--reference", for_shell([*pipeline, "1"]))


@needs_torch()
class Endings(Verifying):
    def assert_nothing_is_left(self):
        for pid in (self.dir / "pids").read_text().split():
            self.assertFalse(Path("/proc", pid).exists())
        left = [path.name for path in (self.dir / "runs").rglob("*") if path.is_file()]
        self.assertEqual([name for name in left if "lock" not in name], ["shardiff-output.log"])
        self.assertFalse((self.dir / "ending").exists())

    def test_a_ranks_error_is_shown_and_nothing_is_judged(self):
        done = self.shardiff("verify --dir runs --", *command("one_rank", "fails"), status=2)
        self.assertIn("ValueError: the script's own error", done.stderr)
        self.assertEqual(list((self.dir / "runs").rglob("*.safetensors")), [])

    def test_a_rank_that_exits_with_a_message_is_heard(self):
        done = self.shardiff("verify --dir runs --", *command("one_rank", "exits"), status=2)
        self.assertIn("the script's last words", done.stderr)

    def test_a_process_that_the_command_did_not_start_is_left_alone(self):
        line = f"exec {for_shell([SHARDIFF])} verify --dir runs -- true 2> >(cat)"
        done = subprocess.run(["bash", "-c", line], cwd=self.dir, capture_output=True, text=True)
        self.assertIn("ended before it trained", done.stdout)

    def test_ctrl_c_and_a_timeout_leave_no_process(self):
        hanging = command("one_rank", "hangs", 1)
        with self.start("verify --dir runs --", *hanging) as process:
            while not (self.dir / "pids").exists() and process.poll() is None:
                time.sleep(0.05)
            self.refuses("another verify is using runs", "verify --dir runs -- true")
            process.send_signal(signal.SIGTERM)
            process.communicate()
        self.assertEqual(process.returncode, -signal.SIGTERM)
        self.assert_nothing_is_left()

        silent = Path("sleep 600 & echo $$ $! > pids; wait")
        done = self.shardiff("verify --dir runs --timeout 1 -- sh -c", silent, status=2)
        self.assertIn("no step and no output for 1 seconds", done.stderr)
        self.assert_nothing_is_left()


class Usage(Case):
    def test_mistakes_are_named(self):
        for arguments, reason in (
            ("python train.py", "put -- before the command"),
            ("--steps 0 -- true", "1 or more, not '0'"),
            ("--json -- python -m train", "--json needs a value"),
            ("--rename blocks -- true", "OLD=NEW"),
            ("-- train.py", "Put python or torchrun before it"),
            ("-- true", "ended before it trained"),
        ):
            self.assertIn(reason, self.shardiff("verify", arguments, status=2).stderr)

    def test_a_file_that_is_no_capture_is_kept(self):
        (self.dir / "runs" / "reference").mkdir(parents=True)
        kept = save(self.dir / "runs" / "reference" / "rank0.safetensors", {"x": ([1], [1])})
        self.refuses("is not a capture", "verify --dir runs -- true")
        self.assertTrue(kept.exists())


if __name__ == "__main__":
    main()
