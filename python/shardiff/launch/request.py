"""The command line of `record`. Reading it needs no torch, so a mistake is refused at once."""

from __future__ import annotations

import argparse
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from shardiff.errors import ShardiffError

if TYPE_CHECKING:
    from shardiff.launch.verify_job import VerifyJob

EXAMPLES = """examples:
  python -m shardiff record runs/full train.py --tp 1
  torchrun --nproc-per-node 2 -m shardiff record runs/sharded train.py --tp 2
  shardiff check runs/full runs/sharded

Other launchers take a module too: accelerate launch -m shardiff record DIR SCRIPT"""


@dataclass(frozen=True)
class Request:
    folder: Path  # absolute, since the script may change the working directory
    shown_folder: str
    steps: int | None  # None for as many as the evidence needs
    skip: int
    layers: int | None
    model: str | None
    only: list[str]
    renames: list[tuple[str, str]]
    compact: bool
    shadow: bool
    is_plain: bool  # `folder` then lies inside that of the capture
    script: str = ""
    is_module: bool = False
    arguments: list[str] = field(default_factory=list)
    earlier_jobs: frozenset[str | None] | None = None  # that had captures in the folder
    job: VerifyJob | None = None  # in place of a script

    def rename(self, name: str) -> str:
        for old, new in self.renames:
            name = name.replace(old, new)
        return name


def step_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"give a whole number of 1 or more, not '{text}'")
    return int(text)


def skip_count(text: str) -> int:
    return 0 if text == "0" else step_count(text)


def old_and_new(text: str) -> tuple[str, str]:
    old, equals, new = text.partition("=")
    if not old or not equals:
        raise argparse.ArgumentTypeError(f"give OLD=NEW, such as blocks=layers, not '{text}'")
    return old, new


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m shardiff record",
        usage="%(prog)s DIR [FLAGS] SCRIPT [ARGUMENT...]",
        description="Runs a PyTorch script, and captures its first training steps into DIR for\n"
        "`shardiff check`. Whatever follows SCRIPT is the script's own.",
        epilog=EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add(
        "--steps",
        type=step_count,
        metavar="N",
        help="end after N optimizer steps [as many as it takes to test every weight, up to 8]",
    )
    add("--skip", type=skip_count, default=0, metavar="N", help="let N steps go by first [0]")
    add(
        "--layers", type=step_count, metavar="N", help="build only the first N blocks of each stack"
    )
    add("--model", metavar="CLASS", help="capture the module of this class")
    add("--only", action="append", metavar="PATTERN", help="capture only such modules: layers.0.*")
    add(
        "--rename",
        action="append",
        type=old_and_new,
        metavar="OLD=NEW",
        help="replace OLD in the modules' names",
    )
    add("--compact", action="store_true", help="write small files, with no copy of the weights")
    add("--no-shadow", action="store_true", help="make no fp64 twins: less memory, less proof")
    add(
        "--plain",
        action="store_true",
        help="run it again with its compiled code, for the capture that DIR already has",
    )
    add("-m", action="store_true", help="SCRIPT is the name of a module, as with python -m")
    add("rest", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def parse_request(words: list[str], launcher_flags: list[str]) -> Request:
    parser, flags = make_parser(), argparse.Namespace()
    operands: list[str] = []
    # Flags may stand before DIR, and between it and SCRIPT.
    for name in ("DIR", "SCRIPT"):
        words = parser.parse_args(words, flags).rest
        words = words[1:] if words[:1] == ["--"] else words
        if not words:
            parser.error(f"{name} is missing")
        if name == "DIR" and Path(words[0]).is_file():
            raise ShardiffError(
                f"{words[0]} is a file. Give a folder for the capture before the script"
            )
        operands.append(words.pop(0))
    folder, script = operands
    if not flags.m and not Path(script).exists():
        is_launcher = script.startswith("python") or script in ("torchrun", "accelerate")
        hint = f" Start with it instead:\n{EXAMPLES}" if is_launcher else ""
        raise ShardiffError(f"there is no script '{script}'.{hint}")
    request = request_of(folder, flags)
    return replace(request, script=script, is_module=flags.m, arguments=launcher_flags + words)


def request_from_flags(folder: str, words: list[str]) -> Request:
    return request_of(folder, make_parser().parse_args(words))


def request_of(folder: str, flags: argparse.Namespace) -> Request:
    folder = str(Path(folder, "plain")) if flags.plain else folder
    return Request(
        folder=Path(folder).resolve(),
        shown_folder=folder,
        steps=flags.steps,
        skip=flags.skip,
        layers=flags.layers,
        model=flags.model,
        only=flags.only or [],
        renames=flags.rename or [],
        compact=flags.compact,
        shadow=not flags.no_shadow,
        is_plain=flags.plain,
    )
