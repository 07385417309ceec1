"""Captures that earlier versions wrote, and damaged ones. These need no PyTorch."""

import json
import os
import random
import shutil
import struct

from harness import MANIFEST, ROOT, Case, faults, main, manifest_of

OLD, NEW, GRAPH = (ROOT / "tests" / "data" / f"capture-{number}" for number in (1, 2, 3))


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

    def test_format_1_does_not_pass_a_gradient_on_one_side_only(self):
        folder = OLD / "with-account"
        report = self.report("check", folder / "full", folder / "detached", status=4)
        self.assertIn("Only one capture has 0/grad_output", report["missing"][0]["what"])

    def test_format_3_has_its_schema_and_gives_a_line(self):
        MANIFEST.validate(manifest_of(GRAPH / "faulty" / "rank1.safetensors"))
        self.assertEqual(
            self.report("check", GRAPH / "full", GRAPH / "sharded")["verdict"], "rounding"
        )
        report = self.report("check", GRAPH / "full", GRAPH / "faulty", status=1)
        self.assertEqual((report["first_faulty"], faults(report)), ("1", ["wrong-scale"]))
        self.assertEqual(report["step"]["fault"]["class"], "Gate")
        self.assertEqual(report["source"][0]["function"], "Gate.forward")

    def test_the_line_is_in_every_format(self):
        sides = GRAPH / "full", GRAPH / "faulty"
        first = self.report("check", *sides, status=1)["source"][0]
        for name in ("text", "markdown", "html", "csv"):
            text = self.shardiff("check", *sides, "--format", name, status=1).stdout
            self.assertIn(
                f"{first['file']}:{first['line']} in Gate.forward", text.replace("\\", "")
            )

    def test_a_damaged_step_is_refused_or_judged_and_never_crashes(self):
        self.damage(NEW)
        self.damage(GRAPH)

    def damage(self, captures):
        shutil.rmtree(self.dir / "damaged", ignore_errors=True)
        shutil.copytree(captures / "faulty", self.dir / "damaged")
        raw = (captures / "faulty" / "rank0.safetensors").read_bytes()
        end = 8 + struct.unpack("<Q", raw[:8])[0]
        dice, statuses = random.Random(0), set()
        for _ in range(int(os.environ.get("SHARDIFF_DAMAGE_ROUNDS", "150"))):
            header, data = json.loads(raw[8:end]), bytearray(raw[end:])
            manifest = json.loads(header["__metadata__"]["shardiff"])
            container, key = dice.choice(list(leaves(manifest["step"])))
            if captures == GRAPH and dice.random() < 0.4:
                table = header[dice.choice(["/nodes", "/edges", "/shapes"])]
                at = dice.randrange(*table["data_offsets"], 8)
                data[at : at + 8] = struct.pack("<q", dice.choice([0, 1, 2, 3, 9, -1, 2**62]))
            elif dice.random() < 0.8:
                container[key] = dice.choice(
                    [0, 1, 2, 5, -1, -7, 2**62, "", "update", [], [3], [10, 1], None]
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
            sides = dice.sample([captures / "full", self.dir / "damaged"], 2)
            done = self.shardiff("check", *sides, status=None)
            self.assertIn(done.returncode, (1, 2, 4), (key, container, done.stderr))
            statuses.add(done.returncode)
        self.assertLessEqual({1, 2}, statuses)


if __name__ == "__main__":
    main()
