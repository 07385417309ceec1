"""Linear layers whose operands are fp8, with a scale for the tensor, each row or each block."""

import bisect
import random

from harness import Case, faults, main, save

TOKENS, IN, OUT = 12, 64, 32
E4M3 = [(c & 7) * 2**-9 if c < 8 else (8 + (c & 7)) * 2.0 ** ((c >> 3) - 10) for c in range(127)]


def code_of(value):
    above = min(bisect.bisect(E4M3, abs(value)), 126)
    nearest = min(above, above - 1, key=lambda code: abs(E4M3[code] - abs(value)))
    return nearest | (128 if value < 0 else 0)


class Quantised:
    """A matrix with one scale for each block. `largest` stands in for each block's maximum."""

    def __init__(self, rows, height, width, largest=None):
        def maximum(top, left):
            return max(abs(v) for row in rows[top : top + height] for v in row[left : left + width])

        tops, lefts = range(0, len(rows), height), range(0, len(rows[0]), width)
        grid = [[(largest or maximum(top, left)) / 448 for left in lefts] for top in tops]
        codes, self.values = [], []
        for i, row in enumerate(rows):
            scales = [grid[i // height][j // width] for j in range(len(row))]
            own = [code_of(v / scale) for v, scale in zip(row, scales, strict=True)]
            codes += own
            self.values.append(
                [E4M3[c & 127] * (-s if c > 127 else s) for c, s in zip(own, scales, strict=True)]
            )
        self.stored = [len(rows), len(rows[0])], bytes(codes)
        self.scale = [len(tops), len(lefts)], [scale for row in grid for scale in row]


def layer(x, weight, factor=1):
    output = [
        factor * sum(a * b for a, b in zip(row, column, strict=True))
        for row in x.values
        for column in weight.values
    ]
    return {
        "input": x.stored,
        "input_scale": x.scale,
        "weight": weight.stored,
        "weight_scale": weight.scale,
        "output": ([TOKENS, len(weight.values)], output),
    }


class Scales(Case):
    def setUp(self):
        super().setUp()
        dice = random.Random(0)
        self.x = Quantised([[dice.gauss(0, 1) for _ in range(IN)] for _ in range(TOKENS)], 1, IN)
        self.weight = [[dice.gauss(0, 0.1 + row / 100) for _ in range(IN)] for row in range(OUT)]
        self.halves = self.weight[: OUT // 2], self.weight[OUT // 2 :]
        self.largest = max(abs(value) for row in self.weight for value in row)

    def check(self, full, ranks, status, flags=""):
        files = [save(self.dir / f"file{i}", tensors) for i, tensors in enumerate([full, *ranks])]
        return self.report("check column-linear", *files, flags, status=status)

    def layers(self, *block, factor=1):
        whole = layer(self.x, Quantised(self.weight, *block))
        return whole, [layer(self.x, Quantised(half, *block), factor) for half in self.halves]

    def test_correct_code_is_identical_and_a_factor_is_found(self):
        for block in ((OUT, IN, self.largest), (1, IN), (16, 16), (1, 32)):
            with self.subTest(block=block):
                self.assertEqual(self.check(*self.layers(*block), 0)["verdict"], "identical")
                wrong = self.check(*self.layers(*block, factor=1.01), 1)
                self.assertEqual(faults(wrong), ["wrong-scale"])

    def test_a_scale_from_a_shards_own_maximum_is_named_and_can_be_allowed(self):
        self.assertEqual(faults(self.check(*self.layers(OUT, IN), 1)), ["local-statistics"])
        self.check(*self.layers(OUT, IN), 0, "--allow local-statistics")

    def test_a_rank_with_another_ranks_scales_is_no_local_statistic(self):
        whole, ranks = self.layers(1, IN)
        ranks[1]["weight_scale"] = ranks[0]["weight_scale"]
        self.assertNotIn("local-statistics", faults(self.check(whole, ranks, 1)))

    def test_a_scale_that_fits_no_blocks_is_refused(self):
        whole = self.layers(1, IN)[0] | {"weight_scale": ([7, 9], [1] * 63)}
        self.refuses("one for each block", "check column-linear", save(self.dir / "full", whole))


if __name__ == "__main__":
    main()
