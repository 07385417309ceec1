"""The scripts of `shardiff completion`, run by the shells themselves."""

import re
import shutil
import subprocess
import unittest

from harness import Case, main

ASK_BASH = (
    'source ./script; COMP_LINE=$1 COMP_POINT=${#1}; _shardiff; printf "%s\\n" "${COMPREPLY[@]}"'
)
# zsh completes only at a prompt, so this types the line into one, and prints what Tab made of it.
ASK_ZSH = r"""
zmodload zsh/zpty
zpty shell zsh -fi
zpty -w shell 'autoload compinit; compinit -uD; source ./script'
zpty -w shell 'shardiff() { print -r "GOT""$*"; exit }'
zpty -w shell "$1"$'\t'
zpty -r shell
"""


class Completion(Case):
    def load(self, shell):
        (self.dir / "script").write_text(self.shardiff("completion", shell).stdout)
        (self.dir / "my report.json").touch()

    def ask(self, shell, program, line):
        command = [shell, "-c", program, shell, line]
        return subprocess.check_output(command, cwd=self.dir, text=True, timeout=60)

    def test_bash_completes_commands_flags_values_and_paths(self):
        self.load("bash")
        for line, words in {
            "shardiff com": ["compare", "completion"],
            "shardiff run ro": ["row-linear"],
            "shardiff run clip --sharded.split-s": ["--sharded.split-scheme"],
            "shardiff run clip --dtype b": ["bf16"],
            "shardiff run clip --order=t": ["tree"],
            "shardiff run clip --backend sim:h": ["h100"],
            "shardiff run clip --inject bias": ["bias-per-rank"],
            "shardiff run clip --ranks ": [""],
            "shardiff show my": ["my report.json"],
        }.items():
            self.assertEqual(self.ask("bash", ASK_BASH, line).splitlines(), words, line)

    def test_every_flag_in_the_help_is_offered(self):
        self.load("bash")
        commands = self.ask("bash", ASK_BASH, "shardiff ").split()
        self.assertIn("capture-script", commands)
        for command in (word for word in commands if not word.startswith("-")):
            flags = re.findall(r"(?m)^ +(--[\w-]+)", self.shardiff(command, "--help").stdout)
            offered = self.ask("bash", ASK_BASH, f"shardiff {command} --").split()
            self.assertLessEqual(set(flags), set(offered), command)

    @unittest.skipUnless(shutil.which("zsh"), "zsh is missing")
    def test_zsh(self):
        self.load("zsh")
        for typed, completed in {
            "doc": "doctor",
            "run ro": "run row-linear",
            "run clip --dtype b": "run clip --dtype bf16",
            "run clip --backend=sim:h": "run clip --backend=sim:h100",
            "check a b --lay": "check a b --layout",
            "show my": "show my report.json",
        }.items():
            self.assertIn(f"GOT{completed}", self.ask("zsh", ASK_ZSH, f"shardiff {typed}"))

    def test_another_shell_is_refused(self):
        self.refuses("give bash or zsh", "completion fish")


if __name__ == "__main__":
    main()
