"""What the command-line tests share: running shardiff, and writing small tensor files."""

import json
import os
import re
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
MANIFEST = jsonschema.Draft202012Validator(
    json.loads((ROOT / "docs" / "capture.schema.json").read_text())
)
HAS_AVX2 = " avx2 " in Path("/proc/cpuinfo").read_text()
TORCH_PYTHON = os.environ.get("SHARDIFF_TORCH_PYTHON", "python3")
# Meson has malloc fill every block, which slows PyTorch down and tests nothing of ours.
WITHOUT_PERTURBING = {"MALLOC_PERTURB_": "0"}
HASWELL = {"OPENBLAS_CORETYPE": "Haswell", "OPENBLAS_NUM_THREADS": "1"}
SMALL = "--tokens 8 --in 64 --out 24 --hidden 48 --ffn 32 --vocab 32 --elements 500"


def needs_packages(*names):
    find = f"from importlib.util import find_spec; assert all(map(find_spec, {names}))"
    found = subprocess.run([TORCH_PYTHON, "-c", find], capture_output=True)
    reason = f"needs {', '.join(names)}: use scripts/test, or set SHARDIFF_TORCH_PYTHON"
    return unittest.skipIf(found.returncode, reason)


def needs_torch():
    return needs_packages("torch", "safetensors")


def make_captures(test_class, script, *arguments):
    """Runs a script of tests/torch on a new folder, with the module that capture-script prints."""
    folder = tempfile.TemporaryDirectory()
    test_class.addClassCleanup(folder.cleanup)
    root = Path(folder.name)
    (root / "shardiff_capture.py").write_bytes(
        subprocess.check_output([SHARDIFF, "capture-script"])
    )
    path = ROOT / "python" if script in ("run_jobs.py", "make_checkpoints.py") else root
    env = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(path), os.environ.get("PYTHONPATH", "")])
    }
    env |= WITHOUT_PERTURBING
    command = [TORCH_PYTHON, ROOT / "tests" / "torch" / script, root, *arguments]
    subprocess.run(command, check=True, env=env)
    return root


def words(arguments):
    """Strings are split at spaces. Anything else, such as a Path, is one word."""
    return [w for a in arguments for w in (a.split() if isinstance(a, str) else [str(a)])]


def save(path, tensors, metadata=None):
    """Writes safetensors from {name: (shape, values)}: fp32, or e4m3 for values that are bytes."""
    header, data = {"__metadata__": metadata} if metadata else {}, b""
    for name, (shape, values) in tensors.items():
        is_fp8 = isinstance(values, bytes)
        packed = values if is_fp8 else struct.pack(f"<{len(values)}f", *values)
        header[name] = {
            "dtype": "F8_E4M3" if is_fp8 else "F32",
            "shape": shape,
            "data_offsets": [len(data), len(data) + len(packed)],
        }
        data += packed
    text = json.dumps(header).encode()
    Path(path).write_bytes(struct.pack("<Q", len(text)) + text + data)
    return Path(path)


def manifest_of(path):
    raw = path.read_bytes()
    header = json.loads(raw[8 : 8 + struct.unpack("<Q", raw[:8])[0]])
    return json.loads(header["__metadata__"]["shardiff"])


def trace(rows, algo):
    """One line of a cuBLASLt log."""
    matrix = f"[type=R_16BF rows=256 cols={rows} ld=256]"
    return (
        f"[2026-01-01 00:00:00][cublasLt][1][Trace][cublasLtTSTMatmul] Adesc={matrix} "
        f"Ddesc=[type=R_16BF rows={rows} cols=8 ld={rows}] "
        "computeDesc=[computeType=COMPUTE_32F transa=OP_T] "
        f"algo=[algoId={algo} stages=MATMUL_STAGES_64xAUTO]\r\n"
    )


def save_capture(folder, changes=None):
    """Writes a capture of one linear layer on one rank."""
    layer = {"input": ([1, 2], [1, 2]), "weight": ([1, 2], [3, 4]), "output": ([1, 1], [11])}
    manifest = {
        "format": 1,
        "world": 1,
        "layers": [{"name": "fc", "kind": "linear"}],
        "layouts": {},
        "settings": {},
    }
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {f"fc/{role}": value for role, value in layer.items()}
    return save(
        folder / "rank0.safetensors", tensors, {"shardiff": json.dumps(manifest | (changes or {}))}
    )


def faults(report):
    return [cause["name"] for cause in report["causes"] if cause["verdict"] != "rounding"]


def tensor(report, name):
    return next(entry for entry in report["tensors"] if entry["name"] == name)


class Case(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        # replay also looks in the folder above a report, which must not be a shared one.
        self.dir = Path(folder.name) / "test"
        self.dir.mkdir()
        # A real GPU would otherwise become the default backend.
        self.env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "TMPDIR": str(self.dir)}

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
        # Whether progress is shown depends on the speed of the machine.
        err = re.sub(r"(?m)^shardiff: [a-z: ]+ \d+/\d+\n", "", err)
        if status is not None:
            self.assertEqual(
                process.returncode, status, f"{words(arguments)}\n{out and out[:2000]}{err}"
            )
        return subprocess.CompletedProcess(arguments, process.returncode, out, err)

    def python(self, *arguments, ranks=1, status=0):
        """Runs the Python that has PyTorch, with the package. Several ranks are torchrun's."""
        env = self.env | WITHOUT_PERTURBING | {"SHARDIFF": SHARDIFF, "OMP_NUM_THREADS": "1"}
        env |= {"PYTHONPATH": str(ROOT / "python"), "GLOO_SOCKET_IFNAME": "lo"}
        torchrun = (
            f"-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node {ranks}"
        )
        command = [TORCH_PYTHON, *words([torchrun] * (ranks > 1) + [*arguments])]
        done = subprocess.run(
            command, cwd=self.dir, env=env, capture_output=True, text=True, timeout=600
        )
        self.assertEqual(done.returncode, status, done.stdout + done.stderr)
        return done

    def report(self, *arguments, **options):
        """Every report that a test looks at is checked against the schema."""
        report = json.loads(self.shardiff(*arguments, "--json -", **options).stdout)
        VALIDATOR.validate(report)
        return report

    def refuses(self, reason, *arguments, status=2, **options):
        done = self.shardiff(*arguments, status=status, **options)
        self.assertIn(reason, done.stderr)
        errors = [line for line in done.stderr.splitlines() if " changed nothing: " not in line]
        self.assertEqual(len(errors), 1, done.stderr)
        self.assertFalse(done.stdout)


def main():
    """Names each skip, and exits with Meson's status for one if nothing ran."""
    result = unittest.main(exit=False).result
    for test, reason in result.skipped:
        print(f"SKIPPED {test}: {reason}")
    if result.wasSuccessful():
        sys.exit(77 if len(result.skipped) >= result.testsRun else 0)
    sys.exit(1)
