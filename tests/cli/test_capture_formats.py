"""Captures that earlier versions wrote, and damaged ones. These need no PyTorch."""

import json
import os
import random
import struct

from harness import ROOT, Case, faults, main

OLD, NEW = (ROOT / "tests" / "data" / f"capture-{number}" for number in (1, 2))


def leaves(value):
    """Each container in some JSON, with each of its keys."""
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], (dict, list)):
            yield from leaves(value[key])


class Formats(Case):
    def test_each_format_opens_alone_with_its_own_and_with_the_other(self):
        for first in (OLD, NEW):
            self.assertEqual(self.report("check", first / "full")["verdict"], "identical")
            for second in (OLD, NEW):
                with self.subTest(first=first.name, second=second.name):
                    report = self.report("check", first / "full", second / "nudged")
                    self.assertEqual(report["verdict"], "rounding")
                    self.assertEqual([layer["name"] for layer in report["layers"]], ["0", "1", "3"])
                    report = self.report("check", first / "full", second / "faulty", status=1)
                    self.assertEqual(report["first_faulty"], "3")

    def test_format_1_still_shows_a_gradient_on_one_side_only(self):
        folder = OLD / "with-account"
        report = self.report("check", folder / "full", folder / "detached", status=1)
        self.assertEqual(set(faults(report)), {"inputs-differ"})

    def test_a_damaged_step_is_refused_or_judged_and_never_crashes(self):
        raw = (NEW / "faulty" / "rank0.safetensors").read_bytes()
        end = 8 + struct.unpack("<Q", raw[:8])[0]
        dice, statuses = random.Random(0), set()
        (self.dir / "damaged").mkdir()
        for _ in range(int(os.environ.get("SHARDIFF_DAMAGE_ROUNDS", "150"))):
            header, data = json.loads(raw[8:end]), bytearray(raw[end:])
            manifest = json.loads(header["__metadata__"]["shardiff"])
            container, key = dice.choice(list(leaves(manifest["step"])))
            if dice.random() < 0.8:
                container[key] = dice.choice(
                    [0, 1, 2, 5, -1, -7, 2**62, "", "update", [], [3], None]
                )
            else:
                at = dice.randrange(len(data) // 8) * 8
                data[at : at + 8] = struct.pack(
                    "<d", dice.choice([1e300, float("nan"), float("inf")])
                )
            header["__metadata__"]["shardiff"] = json.dumps(manifest)
            text = json.dumps(header).encode()
            (self.dir / "damaged" / "rank0.safetensors").write_bytes(
                struct.pack("<Q", len(text)) + text + data
            )
            sides = dice.sample([NEW / "full", self.dir / "damaged"], 2)
            done = self.shardiff("check", *sides, status=None)
            self.assertIn(done.returncode, (1, 2, 4), (key, container, done.stderr))
            statuses.add(done.returncode)
        self.assertLessEqual({1, 2}, statuses)


if __name__ == "__main__":
    main()
