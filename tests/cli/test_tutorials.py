"""Follows the README and the tutorials as a reader would: every command, and every edit."""

import os
import re
import shlex
import shutil
import subprocess

from harness import ROOT, SHARDIFF, TORCH_PYTHON, WITHOUT_PERTURBING, Case, main, needs_torch

# Set by scripts/test-wheel: then nothing of the checkout is on any path.
IS_INSTALLED = "SHARDIFF_INSTALLED" in os.environ
TORCHRUN = "-m torch.distributed.run --standalone --local-addr 127.0.0.1"


def without_figures(text):
    """They depend on the processor and on PyTorch's version, as do the widths of columns."""
    return " ".join(re.sub(r"(?<![\w.])\d+(\.\d+)?(e-?\d+)?", "N", text).split())


@needs_torch()
class Tutorials(Case):
    def setUp(self):
        super().setUp()
        shutil.copytree(ROOT / "examples", self.dir / "examples")
        python = shutil.which(TORCH_PYTHON)
        self.env |= WITHOUT_PERTURBING | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        programs = {"torchrun": f"{shlex.quote(python)} {TORCHRUN}"}
        if IS_INSTALLED:
            self.env["PATH"] = os.path.dirname(python)
            for name in ("SHARDIFF", "PYTHONPATH"):
                self.env.pop(name, None)
        else:
            self.env |= {"SHARDIFF": SHARDIFF, "PYTHONPATH": str(ROOT / "python")}
            programs |= {"python": shlex.quote(python), "shardiff": shlex.quote(SHARDIFF)}
        (self.dir / "bin").mkdir()
        self.env["PATH"] = f"{self.dir / 'bin'}:{self.env['PATH']}"
        for name, words in programs.items():
            (self.dir / "bin" / name).write_text(f'#!/bin/sh\nexec {words} "$@"\n')
            (self.dir / "bin" / name).chmod(0o755)

    def run_commands(self, block):
        printed = ""
        for line in block.splitlines():
            done = subprocess.run(
                [shutil.which("bash"), "-c", line],
                cwd=self.dir,
                env=self.env,
                capture_output=True,
                text=True,
                timeout=600,
            )
            printed += done.stdout + done.stderr
            self.assertEqual(done.returncode, int(line.partition("# exits ")[2] or 0), printed)
        return printed

    def apply_edit(self, block):
        name, *lines = block.splitlines(keepends=True)
        path = self.dir / name.removeprefix("# ").strip()
        old, new = ("".join(line[1:] for line in lines if line[0] != other) for other in "+-")
        self.assertEqual(path.read_text().count(old), 1, old)
        path.write_text(path.read_text().replace(old, new))

    def follow(self, page, fewest_outputs):
        printed, outputs = "", 0
        for kind, block in re.findall(r"(?ms)^```(\w+)\n(.*?)^```", (ROOT / page).read_text()):
            if kind == "sh" and not block.startswith(("scripts/", "pip ")):
                printed = self.run_commands(block)
            elif kind == "diff":
                self.apply_edit(block)
            elif kind == "text":
                for line in block.splitlines():
                    self.assertIn(without_figures(line), without_figures(printed))
                outputs += 1
        self.assertGreaterEqual(outputs, fewest_outputs)

    def test_the_readme(self):
        self.follow("README.md", fewest_outputs=2)

    def test_a_loss_that_differs(self):
        self.follow("docs/tutorial-loss.md", fewest_outputs=4)

    def test_a_flaky_test(self):
        self.follow("docs/tutorial-tolerance.md", fewest_outputs=4)

    def test_a_sampler_that_differs(self):
        self.follow("docs/tutorial-sampler.md", fewest_outputs=4)

    def test_the_package_finds_its_binary(self):
        self.env["PATH"] = ""
        version = self.run_commands(
            f"{shlex.quote(shutil.which(TORCH_PYTHON))} -m shardiff --version"
        )
        self.assertRegex(version, r"^shardiff \d")


if __name__ == "__main__":
    main()
