"""compare and check on the user's own files."""

import json
import math
import operator
import random

from harness import FILES, Case, faults, main, save, tensor

VALUES = [math.sin(7 * i * i + 1) for i in range(48)]


class Compare(Case):
    def ranks(self, *shards, name="w"):
        return [save(self.dir / f"rank{r}", {name: ([len(s)], s)}) for r, s in enumerate(shards)]

    def full(self):
        return save(self.dir / "full", {"w": ([48], VALUES)})

    def test_files_as_pytorch_and_numpy_save_them(self):
        for case in json.loads((FILES / "index.json").read_text()):
            said = case["assert_close"]
            with self.subTest(case["actual"]):
                report = self.report(
                    "compare",
                    FILES / case["expected"],
                    FILES / case["actual"],
                    status=int(bool(said)),
                )
                self.assertEqual(report["verdict"], "different" if said else "identical")
                self.assertEqual(
                    {key: report["tensors"][0]["tolerance"][key] for key in said or {}}, said or {}
                )

    def test_rank2_comes_before_rank10(self):
        ranks = self.ranks(*(VALUES[i : i + 4] for i in range(0, 48, 4)))
        self.assertEqual(
            self.report("compare", self.full(), *sorted(ranks))["verdict"], "identical"
        )

    def test_causes_that_need_no_operands(self):
        first, second = VALUES[:24], VALUES[24:]
        for cause, shards in {
            "wrong-scale": ([v / 2 for v in first], [v / 2 for v in second]),
            "shard-order": (second, first),
            "duplicate-shard": (first, first),
            "missing-reduction": ([v - 1 for v in VALUES], [1] * 48),
            "replicas-disagree": (VALUES, [0] + VALUES[1:]),
        }.items():
            self.assertEqual(
                faults(self.report("compare", self.full(), *self.ranks(*shards), status=1)), [cause]
            )

    def test_a_hint_about_missing_ranks_is_only_for_several(self):
        self.refuses(
            "With one rank, the two must be equal",
            "compare",
            self.full(),
            *self.ranks(VALUES[:16]),
            "--layout w=dim:0",
        )
        two_of_three = self.ranks(VALUES[:16], VALUES[16:32])
        shown = self.shardiff("compare", self.full(), *two_of_three, status=1).stdout
        self.assertIn("Is a rank missing", " ".join(shown.split()))

    def test_a_later_rank_that_disagrees_fails_every_test(self):
        ranks = self.ranks(VALUES, [0] + VALUES[1:])
        for test in ("verdict", "tolerance", "bits"):
            report = self.report("compare --fail-on", test, self.full(), *ranks, status=1)
            self.assertEqual(tensor(report, "w")["tolerance"]["mismatched"], 1)

    def test_only_gets_past_a_complex_tensor(self):
        path = save(self.dir / "a", {"freqs": ([2], [1, 2]), "w": ([1], [3])})
        path.write_bytes(path.read_bytes().replace(b'"F32", "shape": [2]', b'"C64", "shape": [1]'))
        self.refuses("tensor 'freqs': it has the unsupported dtype C64", "compare a a")
        self.refuses("tensor 'freqs'", "compare a a --only f*")
        self.assertEqual(self.report("compare a a --only w")["verdict"], "identical")

    def test_a_lost_flat_shard_is_not_taken_for_a_blank_one(self):
        full = save(self.dir / "full", {"w": ([46], VALUES[:36] + [0] * 10)})
        ranks = self.ranks(VALUES[:12], [0] * 12, VALUES[24:36], [0] * 12)
        self.assertEqual(faults(self.report("compare --layout w=flat", full, *ranks, status=1)), [])

    def test_a_mesh_joins_shards_of_two_dimensions(self):
        full = save(self.dir / "full", {"w": ([4, 6], range(24))})
        blocks = [
            [6 * row + col for row in (top, top + 1) for col in range(left, left + 3)]
            for top in (0, 2)
            for left in (0, 3)
        ]
        ranks = [save(self.dir / f"rank{i}", {"w": ([2, 3], b)}) for i, b in enumerate(blocks)]
        self.shardiff("compare", full, *ranks, "--mesh dp=2,tp=2 --layout w=dim:0/dim:1")
        self.shardiff("compare", full, *ranks, "--mesh dp=2,tp=2 --layout w=dim:1/dim:0", status=1)
        self.refuses("mesh", "compare", full, *ranks, "--mesh dp=2,tp=3 --layout w=dim:0/dim:1")

    def test_partial_sums_match_when_declared(self):
        ranks = self.ranks([v / 2 for v in VALUES], [v / 2 for v in VALUES])
        self.shardiff("compare --layout w=partial", self.full(), *ranks)

    def test_flags_change_what_counts_as_different(self):
        pair = FILES / "fp32.safetensors", FILES / "bf16.safetensors"
        self.assertEqual(self.report("compare", *pair)["verdict"], "close")
        self.shardiff("compare --bitwise", *pair, status=1)
        self.shardiff("compare --rtol 0 --atol 1e-9", *pair, status=1)
        pair = (
            save(self.dir / n, {"x": ([2], [math.nan, v])}) for n, v in (("a", 1), ("b", 1.0000001))
        )
        self.shardiff("compare", *pair, status=1)
        self.shardiff("compare --equal-nan a b")

    def test_names_on_one_side_only_and_aliases(self):
        one, two = ([2], [1, 2]), ([2], [3, 4])
        save(self.dir / "a", {"p": one, "q": two, "old": one})
        save(self.dir / "b", {"p": one, "q": one, "new": two})
        report = self.report("compare a b", status=1)
        self.assertEqual((report["only_expected"], report["only_actual"]), (["old"], ["new"]))
        self.assertIn("'p' and 'q' are bit-identical on the actual side only.", report["notes"])
        self.shardiff("compare a b --only p")
        self.refuses("the expected side has old, p, q", "compare a b --only nothing")


class Check(Case):
    def test_other_names_and_ranks_without_operands(self):
        operands = {
            "hidden_states": ([1, 2], [1, 2]),
            "weight": ([1, 2], [3, 4]),
            "bias": ([1], [10]),
        }
        save(self.dir / "full", operands | {"output": ([1, 1], [21])})
        for rank in range(2):
            save(self.dir / f"rank{rank}", {"output": ([1, 1], [31])})
        self.refuses("--name input=NAME", "check row-linear full rank0 rank1")
        report = self.report(
            "check row-linear full rank0 rank1 --name input=hidden_states", status=1
        )
        self.assertEqual(faults(report), ["bias-per-rank"])
        self.assertTrue(tensor(report, "output")["error"]["sharded"]["proven"])

    def test_what_was_assumed_is_printed(self):
        self.shardiff("run rmsnorm --ranks 1 --save s")
        self.assertIn(
            "Assumed --eps 1e-05",
            self.shardiff("check rmsnorm s/full.safetensors s/rank0.safetensors").stdout,
        )

    def test_an_assumption_that_does_not_hold_is_questioned(self):
        saved = "s/full.safetensors s/rank0.safetensors"
        for op, flag in (("rmsnorm", "--eps 0.001"), ("clip", "--max-norm 0.5")):
            self.shardiff("run", op, flag, "--dtype fp32 --ranks 1 --save s")
            remedy = self.report("check", op, saved, status=1)["causes"][0]["remedy"]
            self.assertIn(f"check again with {flag}.", remedy)
        layer = {"input": ([1, 2], [1, 2]), "weight": ([1, 2], [3, 4]), "b": ([1], [0.3])}
        save(self.dir / "a", layer | {"output": ([1, 1], [11.3])})
        self.assertIn("Not used: b", self.report("check row-linear a a", status=1)["notes"][0])
        self.shardiff("check row-linear a a --name bias=b")

    def test_tensors_that_were_widened_for_saving(self):
        # 1 + 2^-9 rounds to 1 in bf16.
        layer = {"input": ([1, 2], [1, 2**-9]), "weight": ([1, 2], [1, 1]), "output": ([1, 1], [1])}
        save(self.dir / "a", layer)
        self.assertIn("--dtype bf16", self.report("check row-linear a a", status=1)["notes"][0])
        self.shardiff("check row-linear a a --dtype bf16")
        save(self.dir / "b", layer | {"output": ([1, 1], [1.1])})
        self.shardiff("check row-linear b b --dtype bf16", status=1)

    def test_a_cause_on_one_side_does_not_hide_the_other_sides_error(self):
        self.shardiff(
            "run rmsnorm --dtype fp32 --eps 1e-3 --inject local-statistics --ranks 2 --save s",
            status=1,
        )
        text = self.shardiff("check rmsnorm", *sorted((self.dir / "s").iterdir()), status=1).stdout
        self.assertIn("output (sharded)", text)

    def test_logged_norms(self):
        def judged(norms, status):
            return self.report("check clip --ranks 4 --norms", norms, status=status)

        self.assertEqual(judged("2.0 2.015625 --dtype bf16", 0)["verdict"], "rounding")
        self.assertEqual(judged("2.0 2.015625 --dtype fp32", 1)["verdict"], "defect")
        self.assertEqual(judged("1.873 1.874 --dtype fp32", 0)["verdict"], "rounding")
        for norms in ("0.01 0.02", "0.00 0.01", "1.2 1.3", "0.02 0.02"):
            self.assertIn(
                "too few digits", judged(f"{norms} --dtype fp32", 4)["missing"][0]["what"]
            )
        self.assertIn(
            {"times": 4},
            [fit["fit"] for fit in judged("1.5 3.0 --dtype fp32", 1)["norms"]["candidates"]],
        )


class ColumnParallel(Case):
    """A layer of 64 tokens and 64 outputs, whose ranks each save 32 columns."""

    def setUp(self):
        super().setUp()
        dice = random.Random(0)
        self.x, self.w = ([dice.gauss(0, 1) for _ in range(64 * 16)] for _ in range(2))
        self.y = self.product(self.x, self.w)

    def product(self, x, w):
        rows = [[tensor[at : at + 16] for at in range(0, 1024, 16)] for tensor in (x, w)]
        return [[sum(map(operator.mul, a, b)) for b in rows[1]] for a in rows[0]]

    def check(self, status, *flags, y=None, whole=None, shapes=([64], [64]), inputs=()):
        """`shapes` are the token dimensions of the input and of the output."""
        operands = {"input": ([*shapes[0], 16], self.x), "weight": ([64, 16], self.w)}
        output = {"output": ([*shapes[1], 64], [v for row in whole or self.y for v in row])}
        files = [save(self.dir / "full", operands | output)]
        for rank in range(2):
            own = [v for row in y or self.y for v in row[32 * rank : 32 * rank + 32]]
            tensors = {"input": ([64, 16], inputs[rank])} if inputs else {}
            files.append(
                save(self.dir / f"rank{rank}", tensors | {"output": ([*shapes[1], 32], own)})
            )
        return self.report("check column-linear", *files, *flags, status=status)

    def test_a_sample_does_not_pass_over_the_largest_difference(self):
        self.check(0, "--sample 1000")
        for wrong in (math.nan, 1000):
            for row in (0, 63):
                y = [list(each) for each in self.y]
                y[row][40] = wrong
                self.check(1, "--sample 1000", y=y)

    def test_a_result_may_have_other_token_dimensions_than_its_operand(self):
        swapped = [row[32:] + row[:32] for row in self.y]
        nudged = [[*row[:40], row[40] + 5, *row[41:]] for row in self.y]
        for shapes in (([64], [2, 32]), ([2, 32], [64])):
            self.assertEqual(faults(self.check(1, y=swapped, shapes=shapes)), ["shard-order"])
            error = tensor(self.check(1, y=nudged, shapes=shapes), "output")["error"]["sharded"]
            self.assertEqual(error["location"]["ranks"], [1])

    def test_allowing_replicas_that_disagree_leaves_their_results_unjudged(self):
        inputs = (self.x, [self.x[0] + 1e-6, *self.x[1:]])
        report = self.check(4, "--allow replicas-disagree", inputs=inputs)
        self.assertIn("no reference", report["missing"][0]["what"])

    def test_an_allowed_cause_does_not_hide_the_same_one_where_it_is_not_allowed(self):
        def with_bits(bits):
            def cut(value):
                fraction, exponent = math.frexp(value)
                return math.ldexp(round(fraction * 2**bits), exponent - bits)

            return self.product([cut(v) for v in self.x], [cut(v) for v in self.w])

        cause = self.check(1, "--allow tf32", whole=with_bits(11), y=with_bits(8))["causes"][0]
        self.assertEqual((cause["side"], cause["fit"]["mantissa_bits"]), ("sharded", 7))


if __name__ == "__main__":
    main()
