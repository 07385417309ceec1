"""python -m shardiff: `record` captures a script, and any other command is the binary's."""

from __future__ import annotations

import os
import sys

from shardiff.binary import BAD_INPUT, find_binary
from shardiff.errors import ShardiffError
from shardiff.launch.request import parse_request


def main(words: list[str]) -> None:
    # DeepSpeed's launcher and torch.distributed.launch put this flag first. It is the script's.
    launcher_flags = [w for w in words[:1] if w.startswith(("--local_rank=", "--local-rank="))]
    words = words[len(launcher_flags) :]
    if words[:1] != ["record"]:
        binary = find_binary()
        os.execv(binary, [binary, *words])
    request = parse_request(words[1:], launcher_flags)
    try:
        from shardiff.launch.running import record_script
    except ModuleNotFoundError as error:
        raise ShardiffError(f"recording needs {error.name}, which this Python lacks") from error
    record_script(request)


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except ShardiffError as error:
        print(f"shardiff: {error}", file=sys.stderr)
        sys.exit(BAD_INPUT)
