"""Wrong words, wrong files and awkward values. test_faults.py has what goes wrong outside."""

import json
import math
import os
import random

from harness import FILES, SMALL, Case, main, save, save_capture

ROUNDS = int(os.environ.get("SHARDIFF_DAMAGE_ROUNDS", "30"))
OPERATORS = (
    "column-linear",
    "row-linear --sequence-parallel",
    "layernorm",
    "rmsnorm --split hidden",
    "clip",
    "grad-sync",
    "block",
)


def damaged(report, dice):
    """Removes or replaces one field, at any depth."""
    parent = report
    while True:
        key = dice.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
        if not (isinstance(parent[key], (dict, list)) and parent[key] and dice.random() < 0.8):
            break
        parent = parent[key]
    if dice.random() < 0.5:
        del parent[key]
    else:
        parent[key] = dice.choice([None, -1, 0, 1e300, "", [], {}])
    return report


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

    def test_a_folder_with_a_damaged_file_is_refused(self):
        whole = save_capture(self.dir / "capture")
        for content in (b"", whole.read_bytes()[:-4]):
            whole.write_bytes(content)
            self.refuses("rank0.safetensors", "check capture")
            self.refuses("rank0.safetensors", "doctor --vectors capture")
        for changes in (
            {"layers": None},
            {"layers": [{}]},
            {"world": 2},
            {"format": 2},
            {"format": 3},
            {"layouts": [1]},
        ):
            save_capture(self.dir / "capture", changes)
            self.refuses("rank0.safetensors", "check capture")
        self.shardiff("sweep clip --dir out", SMALL)
        results = self.dir / "out" / "results.jsonl"
        results.write_text(json.dumps(json.loads(results.read_text()) | {"case": 7}) + "\n")
        self.refuses("no case of this sweep", "sweep clip --dir out", SMALL)

    def test_an_endless_file_is_refused(self):
        for command in ("run", "show", "replay", "algos --log"):
            self.refuses("the limit is 100 MB", command, "/dev/zero")
        self.refuses("not a regular file", "compare /dev/zero /dev/zero")

    def test_a_file_for_another_command_gets_a_pointer_to_it(self):
        save_capture(self.dir / "captures" / "full")
        save(self.dir / "x.safetensors", {"x": ([1], [1])})
        for command, reason in {
            "compare captures/full captures/full": "shardiff check",
            "check captures": "captures/full",
            "check x.safetensors x.safetensors": "use compare",
            "diff x.safetensors x.safetensors": "shardiff compare",
            "run clip --tp 2": "Did you mean '--ranks'?",
        }.items():
            self.refuses(reason, command)

    def test_one_rank_and_more_ranks_than_rows(self):
        for op in OPERATORS:
            for ranks, verdicts in ((1, {"identical"}), (100, {"identical", "rounding"})):
                with self.subTest(op=op, ranks=ranks):
                    name = op.split()[0]
                    saved = self.dir / f"{name}-{ranks}"
                    self.shardiff("run", op, SMALL, "--ranks", ranks, "--json r.json --save", saved)
                    files = sorted(saved.iterdir())
                    self.assertIn(
                        json.loads((self.dir / "r.json").read_text())["verdict"], verdicts
                    )
                    self.assertIn(self.report("check", name, *files)["verdict"], verdicts)
                    self.assertEqual(self.report("replay r.json")["verdict"], "same")
        for ranks in (1, 100):
            self.shardiff("algos row-linear --tokens 2 --in 8 --out 4 --ranks", ranks)
            self.shardiff("algos column-linear --tokens 2 --in 8 --out 4 --ranks", ranks)
            self.shardiff(f"sweep rmsnorm --tokens 2 --ranks {ranks} --dir sweep-{ranks}")
            files = sorted((self.dir / f"column-linear-{ranks}").iterdir())
            self.assertEqual(self.report("compare --only weight", *files)["verdict"], "identical")

    def test_nan_and_infinite_operands_are_not_judged_and_it_says_so(self):
        for special in (math.nan, math.inf):
            x = ([2, 2], [special, 1, 2, 3])
            for op, tensors in {
                "layernorm": {"input": x, "weight": ([2], [3, 4])},
                "clip": {"grad.w": x},
                "row-linear": {"input": x, "weight": ([1, 2], [3, 4])},
            }.items():
                flags = op, "--ranks 2 --inputs", save(self.dir / "x", tensors)
                saved = "s/full.safetensors s/rank0.safetensors s/rank1.safetensors"
                for command in (("run", *flags, "--save s"), ("check", op, saved)):
                    self.shardiff(*command, "--json r.json", status=4)
                    self.assertEqual(self.report("replay r.json")["verdict"], "same")
                    self.assertEqual(self.report("diff r.json r.json")["verdict"], "same")
                    for form in ("text", "markdown", "html"):
                        shown = self.shardiff("show r.json --format", form).stdout
                        self.assertIn("could not be judged", shown)
            missing = self.report("algos", *flags, status=4)["missing"]
            self.assertIn("could not be judged", missing[0]["what"])
            self.assertEqual(self.report("compare x x")["verdict"], "identical")
            norms = f"check clip --ranks 2 --dtype fp16 --norms 1 {special}"
            self.assertEqual(self.report(norms, status=1)["verdict"], "overflow")

    def test_a_report_does_not_replace_an_input(self):
        self.refuses(
            "would overwrite", "compare a a --json", save(self.dir / "a", {"x": ([1], [1])})
        )

    def test_a_report_with_a_damaged_field_is_shown_or_refused(self):
        self.shardiff("run rmsnorm --ranks 2 --save s", SMALL)
        pair = "s/full.safetensors s/rank0.safetensors s/rank1.safetensors"
        dice = random.Random(0)
        for command in (
            f"run block {SMALL} --trials 2",
            f"check rmsnorm {pair} --eps 0.5",
            f"compare {pair}",
            "algos --backend sim:h100 --tokens 2 --in 128 --out 4",
        ):
            text = json.dumps(self.report(command, status=None))
            for _ in range(ROUNDS):
                (self.dir / "r").write_text(json.dumps(damaged(json.loads(text), dice)))
                reader = dice.choice(["show r --format html", "show r", "diff r r", "replay r"])
                done = self.shardiff(reader, status=None)
                self.assertIn(done.returncode, (0, 1, 2), done)
                self.assertEqual(done.stderr.count("\n"), done.returncode // 2, done)


if __name__ == "__main__":
    main()
