"""What the command-line tests share: running shardiff, and writing small tensor files."""

import json
import os
import struct
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

import jsonschema

ROOT = Path(__file__).resolve().parents[2]
SHARDIFF = os.environ.get("SHARDIFF", str(ROOT / "build" / "shardiff"))
FILES = ROOT / "tests" / "data" / "files"
SANITIZED = "SHARDIFF_SANITIZED" in os.environ
SCHEMA = json.loads((ROOT / "docs" / "report.schema.json").read_text())
VALIDATOR = jsonschema.Draft202012Validator(SCHEMA | {"additionalProperties": False})
HAS_AVX2 = " avx2 " in Path("/proc/cpuinfo").read_text()
HASWELL = {"OPENBLAS_CORETYPE": "Haswell", "OPENBLAS_NUM_THREADS": "1"}
SMALL = "--tokens 8 --in 64 --out 24 --hidden 48 --ffn 32 --vocab 32 --elements 500"


def words(arguments):
    """Strings are split at spaces. Anything else, such as a Path, is one word."""
    return [w for a in arguments for w in (a.split() if isinstance(a, str) else [str(a)])]


def save(path, tensors):
    """Writes fp32 safetensors from {name: (shape, values)}."""
    header, data = {}, b""
    for name, (shape, values) in tensors.items():
        packed = struct.pack(f"<{len(values)}f", *values)
        header[name] = {
            "dtype": "F32",
            "shape": shape,
            "data_offsets": [len(data), len(data) + len(packed)],
        }
        data += packed
    text = json.dumps(header).encode()
    Path(path).write_bytes(struct.pack("<Q", len(text)) + text + data)
    return Path(path)


def faults(report):
    return [cause["name"] for cause in report["causes"] if cause["verdict"] != "rounding"]


def tensor(report, name):
    return next(entry for entry in report["tensors"] if entry["name"] == name)


class Case(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.dir = Path(folder.name)
        # A real GPU would otherwise become the default backend.
        self.env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "TMPDIR": folder.name}

    def start(self, *arguments, env=None, launcher=(), **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
        command = [*launcher, SHARDIFF, *words(arguments)]
        return subprocess.Popen(
            command, cwd=self.dir, env=self.env | (env or {}), text=True, **options
        )

    def shardiff(self, *arguments, status=0, **options):
        with self.start(*arguments, **options) as process:
            try:
                out, err = process.communicate(timeout=300)
            finally:
                process.kill()
        if status is not None:
            self.assertEqual(
                process.returncode, status, f"{words(arguments)}\n{out and out[:2000]}{err}"
            )
        return subprocess.CompletedProcess(arguments, process.returncode, out, err)

    def report(self, *arguments, **options):
        """Every report that a test looks at is checked against the schema."""
        report = json.loads(self.shardiff(*arguments, "--json -", **options).stdout)
        VALIDATOR.validate(report)
        return report

    def refuses(self, reason, *arguments, status=2, **options):
        done = self.shardiff(*arguments, status=status, **options)
        self.assertIn(reason, done.stderr)
        self.assertEqual(done.stderr.count("\n"), 1, done.stderr)
        self.assertFalse(done.stdout)


def main():
    """Names each skip, and exits with Meson's status for one if nothing ran."""
    result = unittest.main(exit=False).result
    for test, reason in result.skipped:
        print(f"SKIPPED {test}: {reason}")
    if result.wasSuccessful():
        sys.exit(77 if len(result.skipped) >= result.testsRun else 0)
    sys.exit(1)
