import random

from harness import Case, faults, main, save

RANKS, SIZE = 4, 3000


class AllReduce(Case):
    def setUp(self):
        super().setUp()
        dice = random.Random(0)
        self.terms = [[dice.gauss(0, 1) for _ in range(SIZE)] for _ in range(RANKS)]

    def weighted(self, *weights):
        return [
            sum(weight * term for weight, term in zip(weights, column, strict=True))
            for column in zip(*self.terms, strict=True)
        ]

    def check(self, output, flags="", expected=None, status=1):
        full = save(self.dir / "full", {"output": ([SIZE], expected or self.weighted(1, 1, 1, 1))})
        ranks = [
            save(self.dir / f"rank{rank}", {"input": ([SIZE], term), "output": ([SIZE], output)})
            for rank, term in enumerate(self.terms)
        ]
        return self.report("check all-reduce", full, *ranks, flags, status=status)

    def test_a_sum_and_a_mean_pass_as_what_they_are(self):
        mean = self.weighted(*[1 / RANKS] * RANKS)
        self.check(self.weighted(1, 1, 1, 1), status=0)
        self.check(mean, "--reduce mean", expected=mean, status=0)
        (cause,) = self.check(mean)["causes"]
        self.assertEqual(cause["name"], "wrong-scale")
        self.assertAlmostEqual(cause["fit"]["factor"], 1 / RANKS, places=4)

    def test_a_rank_that_is_left_out_or_counted_twice_is_named(self):
        for weights, name, rank in (
            ((1, 1, 0, 1), "missing-reduction", 2),
            ((1, 2, 1, 1), "double-count", 1),
            ((1, 1, 1, 0.5), "wrong-scale", 3),
        ):
            (cause,) = self.check(self.weighted(*weights))["causes"]
            self.assertEqual((cause["name"], cause["fit"]["rank"]), (name, rank))

    def test_a_stale_slice_is_located(self):
        output = self.weighted(1, 1, 1, 1)
        output[1024:1536] = self.weighted(1, 0, 1, 1)[1024:1536]
        (cause,) = self.check(output)["causes"]
        self.assertEqual(
            [cause["fit"][key] for key in ("rank", "first", "elements")], [1, 1024, 512]
        )

    def test_a_slice_from_an_earlier_call_gets_no_invented_cause(self):
        output = self.weighted(1, 1, 1, 1)
        output[2048:] = output[: SIZE - 2048]
        report = self.check(output)
        self.assertEqual((report["verdict"], faults(report)), ("defect", []))
        self.assertIn("elements 2048 to 2999", str(report))

    def test_run_passes_in_every_order_and_exactly_on_integers(self):
        for order in ("ring", "tree", "sequential", "pairwise"):
            flags = f"run all-reduce --elements 5000 --ranks 6 --dtype bf16 --order {order}"
            self.assertEqual(self.report(flags, "--reduce mean")["verdict"], "rounding")
            self.assertEqual(self.report(flags, "--data integers")["verdict"], "identical")


if __name__ == "__main__":
    main()
