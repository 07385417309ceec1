"""Every command under a full disk, a closed pipe, Ctrl-C, and caps on memory and time."""

import contextlib
import json
import os
import re
import resource
import signal
import time
import unittest
from pathlib import Path

from harness import SANITIZED, SMALL, VALIDATOR, Case, main, save_capture, trace

SAVED = "saved/full.safetensors saved/rank0.safetensors saved/rank1.safetensors"
REPORTING = [
    f"run row-linear {SMALL}",
    "run cases.json",
    f"check rmsnorm {SAVED}",
    "check capture capture",
    "check clip --norms 1 1 --ranks 2 --dtype fp32",
    f"compare --only output {SAVED}",
    "algos --tokens 2 --in 8 --out 4 --backend sim:h100",
    "algos --log gemms.log",
    "sweep cases.json --dir swept",
    "diff swept swept",
    "replay run.json",
    "doctor --backend sim:v100",
]
EVERY = [*REPORTING, "show run.json", "capture-script", "run --help", "--version"]
ENDLESS = ["run clip --trials 1e7", "run endless.json", "sweep endless.json --dir endless"]
OLD = "an earlier report"


def limited(which, amount):
    return lambda: resource.setrlimit(which, (amount, resource.getrlimit(which)[1]))


def allow_interrupts():
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def handles_interrupts(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(r"SigCgt:\s*(\w+)", status)[1], 16) >> (signal.SIGINT - 1) & 1


@contextlib.contextmanager
def full_pipe():
    """A command that prints into this cannot finish."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    with contextlib.suppress(BlockingIOError):
        while os.write(writer, bytes(4096)):
            pass
    os.set_blocking(writer, True)
    yield writer
    os.close(reader)
    os.close(writer)


class Faults(Case):
    def setUp(self):
        super().setUp()
        # One thread of its own, on any machine: OpenBLAS maps 128 MiB for each.
        self.env |= {"OPENBLAS_NUM_THREADS": "2", "SHARDIFF_THREADS": "2"}
        for name, seeds in (("cases", 2), ("endless", 9_999_999)):
            config = {"op": "clip", "elements": 100, "axes": {"seed": {"to": seeds}}}
            (self.dir / f"{name}.json").write_text(json.dumps(config))
        (self.dir / "gemms.log").write_text(trace(64, 66))
        save_capture(self.dir / "capture")
        self.shardiff("run rmsnorm --ranks 2 --save saved --json run.json", SMALL)
        self.shardiff("sweep cases.json --dir swept")
        self.out = self.dir / "out.json"
        self.out.write_text(OLD)

    def files(self):
        return {path: path.read_bytes() for path in self.dir.rglob("*") if path.is_file()}

    def assert_nothing_is_half_written(self):
        self.assertEqual(list(self.dir.rglob("*.part")), [])
        for results in self.dir.rglob("*.jsonl"):
            self.assertIn(results.read_text()[-1:], ("", "\n"))
        text = self.out.read_text()
        if text != OLD:
            for report in [text] if text.startswith("{\n") else text.splitlines():
                VALIDATOR.validate(json.loads(report))
        self.out.write_text(OLD)

    def interrupt(self, command, delay, number=signal.SIGINT):
        with (
            full_pipe() as pipe,
            self.start(command, stdout=pipe, preexec_fn=allow_interrupts) as process,
        ):
            while process.poll() is None and not handles_interrupts(process):
                time.sleep(0.001)
            time.sleep(delay)
            process.send_signal(number)
            message = process.communicate(timeout=60)[1]
        self.assertEqual(process.returncode, -number, f"{command}: {message}")
        return message

    def test_a_full_disk_changes_no_file(self):
        before = self.files()
        full = {"preexec_fn": limited(resource.RLIMIT_FSIZE, 200)}
        for command in REPORTING:
            self.refuses(
                "cannot write out.json: File too large", command, "--json out.json", **full
            )
            self.refuses("No space left", command, "--json /dev/full")
        self.assertEqual(self.files(), before)

    def test_a_save_that_does_not_fit_leaves_the_earlier_one_whole(self):
        before = self.files()
        (self.dir / "saved" / "rank2.safetensors").symlink_to("/dev/full")
        self.refuses("No space left", "run rmsnorm --ranks 3 --save saved")
        self.assertEqual(self.files(), before)

    def test_a_save_that_is_stopped_is_all_old_or_all_new(self):
        command = "run rmsnorm --tokens 2 --hidden 8 --ranks 1024 --remedies never --save many"
        self.shardiff(command)
        first = self.dir / "many" / "full.safetensors"
        old = {path: path.stat().st_ino for path in first.parent.iterdir()}
        with self.start(command, "--seed 1") as process:
            while process.poll() is None and first.stat().st_ino == old[first]:
                pass
            process.terminate()
        self.assertEqual([path for path in old if path.stat().st_ino == old[path]], [])
        self.assert_nothing_is_half_written()

    def test_a_sweep_that_fills_the_disk_resumes(self):
        whole = (self.dir / "swept" / "results.jsonl").read_text()
        command = "sweep cases.json --dir again"
        self.refuses(
            "again to resume", command, preexec_fn=limited(resource.RLIMIT_FSIZE, len(whole) // 2)
        )
        self.assert_nothing_is_half_written()
        self.shardiff(command)
        self.assertEqual((self.dir / "again" / "results.jsonl").read_text(), whole)

    def test_output_that_is_closed_or_full_gets_a_message(self):
        reader, writer = os.pipe()
        os.close(reader)
        with open(writer, "w") as broken, open("/dev/full", "w") as full:
            for command in [*EVERY, *(f"{command} --json -" for command in REPORTING)]:
                self.refuses("standard output: Broken pipe", command, stdout=broken)
                self.refuses("standard output: No space left", command, stdout=full)
        self.refuses("standard output", "show run.json", preexec_fn=lambda: os.close(1))

    def test_ctrl_c_leaves_the_old_report_or_the_whole_new_one(self):
        for command in EVERY + ENDLESS:
            flag = " --json out.json" if command in REPORTING + ENDLESS else ""
            for delay in (0, 0.005, 0.1):
                self.assertIn("interrupted", self.interrupt(command + flag, delay))
                self.assert_nothing_is_half_written()

    def test_a_kill_during_the_work_leaves_no_draft(self):
        self.interrupt("run clip --trials 1e7 --json out.json", 0.5, signal.SIGKILL)
        self.assert_nothing_is_half_written()

    def test_a_cap_on_time_gets_a_message(self):
        for command in ENDLESS:
            done = self.shardiff(
                command, "--json out.json", status=2, preexec_fn=limited(resource.RLIMIT_CPU, 1)
            )
            self.assertIn("out of processor time", done.stderr)
            self.assert_nothing_is_half_written()

    @unittest.skipIf(SANITIZED, "a sanitizer needs terabytes of address space")
    def test_a_cap_on_memory_gives_the_result_or_a_message(self):
        large = "run row-linear --in 2048 --out 2048 --remedies never"
        for command in [*EVERY, large, "sweep cases.json --dir devices --devices 0,1"]:
            expected = self.shardiff(command).stdout
            for which in (resource.RLIMIT_AS, resource.RLIMIT_DATA):
                for megabytes in (130, 200, 300, 450, 700):
                    done = self.shardiff(
                        command, status=None, preexec_fn=limited(which, megabytes << 20)
                    )
                    with self.subTest(command=command, which=which, megabytes=megabytes):
                        if "were not tried: memory ran out" in done.stdout:
                            self.assertEqual(done.stdout.split("Why")[0], expected.split("Why")[0])
                        elif done.returncode == 0:
                            self.assertEqual(done.stdout, expected)
                        else:
                            self.assertEqual(done.returncode, 2, done.stderr)
                            self.assertIn("memory", done.stderr)
        self.refuses(
            "of memory",
            "run row-linear --in 2e4 --out 2e4",
            preexec_fn=limited(resource.RLIMIT_AS, 2 << 30),
        )

    def test_reports_can_be_piped_in(self):
        for command in ("run cases.json", f"run clip {SMALL}"):
            with self.start(command, "--json -") as source:
                shown = self.shardiff("show /dev/stdin", stdin=source.stdout).stdout
            self.assertEqual(shown, self.shardiff(command).stdout)


if __name__ == "__main__":
    main()
